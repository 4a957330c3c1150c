#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

#include "anomaly/ops/accelerator.h"

namespace torchblame::detail {

/// Scans tensors on devices that we have no kernel for, with torch's own multi-tensor ops and one
/// small copy for each device. Only a tensor that is bad is copied whole.
std::vector<Scanned> scan_with_torch(std::span<const at::Tensor> tensors);

/// The largest magnitude in each of one device's tensors, or its value if it has only one.
struct DevicePeaks {
  std::vector<std::size_t> positions;
  at::Tensor values;  ///< This stays on the device, and has one element for each position.
};

/// Undefined tensors are left out. This waits for nothing.
std::vector<DevicePeaks> peaks_with_torch(std::span<const at::Tensor> tensors);

}  // namespace torchblame::detail
