#pragma once

#include "anomaly/alarms/policy.h"

// Delivers what has been found since the last point at which it could be.

namespace torchblame::detail {

/// Delivers failed checks and harm to lasting state. With `wait`, also what a device is working on.
void deliver_queued(bool wait);

/// Audits lasting state, whatever is at work.
void deliver_damage(Policy& policy, bool is_last_chance = false);

/// Delivers what is queued at the end of a scope, and decides on the alarms that `policy` still
/// holds.
void settle(const Policy* policy);

/// Does the same but only logs, as an exception is in flight.
void log_queued(const Policy* policy);

/// True while an optimizer that has met a bad step is still at work. Its line search may put bad
/// values into the weights, and take them out again.
bool is_optimizer_recovering();

}  // namespace torchblame::detail
