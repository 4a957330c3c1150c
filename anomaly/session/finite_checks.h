#pragma once

#include <ATen/core/Tensor.h>

#include "torchblame/report.h"

// Tensors that matter because the program has said so.

namespace torchblame::detail {

/// `traced_line` is the line of a check in compiled code.
void check_finite_now(const at::Tensor& tensor, const Blame* traced_line = nullptr);

/// Judges the loss that a replayed step returns, for its caller to run backward from.
void check_returned_loss(const at::Tensor& loss);

}  // namespace torchblame::detail
