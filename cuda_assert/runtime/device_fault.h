#pragma once

#include <optional>
#include <string_view>

#include "cuda_assert/runtime/mailbox.h"

namespace torchblame::detail {

/// Explains a check that has failed on a device, and what that means for its context.
Diagnosis explain_arrival(const Arrival& arrival, bool is_dead);

/// Says why the context has died. Without a record of ours, it does so only if that `is_certain`.
std::optional<Diagnosis> explain_death(bool is_certain);

/// See `Accelerator::explain_fault`.
std::optional<Diagnosis> explain_device_error(std::string_view message);

}  // namespace torchblame::detail
