#pragma once

#include <string_view>

#include "cuda_assert/runtime/mailbox.h"

namespace torchblame::detail {

/// The report of a check that has failed on a device, and what that means for its context.
Report explain_arrival(const Arrival& arrival, bool is_dead);

/// Says why the context has died. Without a record of ours, only if that `is_certain`.
bool explain_death(Report& report, bool is_certain);

/// See `Accelerator::explain_fault`.
bool explain_device_error(Report& report, std::string_view message);

}  // namespace torchblame::detail
