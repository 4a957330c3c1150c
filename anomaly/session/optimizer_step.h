#pragma once

#include <ATen/core/Tensor.h>

#include <span>

namespace torchblame::detail {

/// `guarded` says that the optimizer gets its gradients later, or skips bad ones itself.
void before_optimizer_step(std::span<const at::Tensor> parameters, bool guarded);

void after_optimizer_step();

}  // namespace torchblame::detail
