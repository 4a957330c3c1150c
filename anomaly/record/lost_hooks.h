#pragma once

#include <ATen/core/Tensor.h>

#include "anomaly/stacks/trace.h"

// `DistributedDataParallel` hooks the node that accumulates each weight's gradient, and torch drops
// that node when the weight gets another dtype or device.

namespace torchblame::detail {

/// A weight is about to get the storage of `values`, as it does in `.to()`.
void note_loss_of_hooks(const at::Tensor& weight, const at::Tensor& values);

/// The line that has cost a weight its hooks. It is empty if the weight has some now.
Trace line_that_lost_hooks(const at::Tensor& weight);

}  // namespace torchblame::detail
