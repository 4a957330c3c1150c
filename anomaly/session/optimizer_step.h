#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>

#include "anomaly/findings/surveyor.h"

namespace torchblame::detail {

/// What an optimizer does with a bad gradient, as far as is known. `_patches/optimizer.py` mirrors
/// this.
enum class OptimizerKind : std::uint8_t {
  Plain,    ///< The optimizer is one of torch's own, and writes the gradient to the weights.
  Unknown,  ///< The optimizer has a step or a hook of the program's, which may guard against that.
  Searching,  ///< The optimizer is L-BFGS, whose line search backs away from a bad trial point.
  Scaled,     ///< A `GradScaler` has told it whether to skip the step.
};

/// The closure of a step has returned, so the gradients are final.
void after_closure(const Update& update, OptimizerKind kind);

/// The step begins. `has_closure` says that its gradients are still to come.
void before_optimizer_step(const Update& update, OptimizerKind kind, bool has_closure);

/// False if `after_optimizer_step` may be given no parameters.
bool needs_weights_after_step();
void after_optimizer_step(std::span<const at::Tensor> parameters, OptimizerKind kind);

}  // namespace torchblame::detail
