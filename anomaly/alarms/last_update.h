#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "anomaly/ops/op_info.h"

// An update by hand is followed by no call of ours if it is the run's last. What it does to the
// weights is therefore noted as it happens, and judged as the run ends.

namespace torchblame::detail {

/// A healthy call of `backward` or `grad` has given these weights these gradients.
void note_last_call(std::span<const at::Tensor> weights, std::span<const at::Tensor> gradients);

/// An op outside backward and the optimizer has left a NaN in `tensor`.
void note_nan_result(const OpInfo& op, const at::Tensor& tensor, bool is_in_place);

/// Tells the user at once if `tensor`, which has just been given a NaN, is a weight. The alarm
/// itself waits for the next call, as the program may yet mend the weight.
void announce_damage(const at::Tensor& tensor);

/// Sounds an alarm if the last update has left a NaN in a weight that no audit can see.
void deliver_last_update();

}  // namespace torchblame::detail
