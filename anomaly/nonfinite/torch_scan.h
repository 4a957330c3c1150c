#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

#include "anomaly/ops/accelerator.h"

namespace torchblame::detail {

/// Scans tensors on devices that we have no kernel for, with torch's own multi-tensor ops and one
/// small copy for each device. Only a tensor that is bad is copied whole.
std::vector<Scanned> scan_with_torch(std::span<const at::Tensor> tensors);

/// The largest magnitude in a tensor, or its only value. The result stays on its device.
at::Tensor peak_with_torch(const at::Tensor& tensor);

}  // namespace torchblame::detail
