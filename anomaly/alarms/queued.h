#pragma once

#include "anomaly/alarms/policy.h"

#include <ATen/core/Tensor.h>

// Delivers what has been found since the last point at which it could be.

namespace torchblame::detail {

/// Delivers failed checks and harm to lasting state. With `wait`, also what a device is working on.
void deliver_queued(bool wait);

/// Audits lasting state, whatever is at work.
void deliver_damage(Policy& policy, bool is_last_chance = false);

/// Tells the user at once if the tensor that has just been given a NaN is a weight, since the
/// process may not live to make another call. The alarm itself waits, as the program may yet mend
/// the weight.
void announce_damage(const at::Tensor& written);

/// Sounds an alarm if the update after the last healthy call has put a NaN in the place of a
/// weight.
void deliver_last_update();

/// Delivers what is queued at the end of a scope, and decides on the alarms that `policy` still
/// holds.
void settle(const Policy* policy);

/// Does the same but only logs, as an exception is in flight.
void log_queued(const Policy* policy);

/// True while an optimizer that has met a bad step is still at work. Its line search may put bad
/// values into the weights, and take them out again.
bool is_optimizer_recovering();

}  // namespace torchblame::detail
