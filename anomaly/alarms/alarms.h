#pragma once

#include "anomaly/alarms/deliver.h"
#include "anomaly/explain/harm.h"

// Alarms about non-finite values.

namespace torchblame::detail {

/// Raises, warns or calls the handler, as the policy says.
void sound_alarm(Policy& policy, const Harm& harm);

/// Logs harm that the program deals with itself, once for each line.
void log_once(Policy& policy, const Harm& harm, Channel channel);

/// Until the next backward call, no other alarm is about these same values spreading.
void mark_reported(const Origin& origin);
void mark_reported(const Inspection& inspection);
bool was_just_reported(const Origin& origin);

}  // namespace torchblame::detail
