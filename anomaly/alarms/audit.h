#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>

#include "anomaly/alarms/alarms.h"

// Harm outside the backward pass: in a model's or an optimizer's state, and in checked tensors.

namespace torchblame::detail {

/// The worst of the non-finite values written to state since the last audit, unless reported.
std::optional<Harm> audit_state();

/// Delivers failed checks and queued harm. With `wait`, also what a device is still working on.
void deliver_queued(bool wait);

/// As `deliver_queued`, but only logs: for when an exception is in flight.
void log_queued();

/// `traced_line` is the line of a check in compiled code.
void check_finite_now(const at::Tensor& tensor, const Blame* traced_line = nullptr);

}  // namespace torchblame::detail
