#pragma once

#include <ATen/core/Tensor.h>

#include <limits>
#include <optional>
#include <span>
#include <vector>

#include "anomaly/ops/accelerator.h"

// The largest magnitudes in tensors that are not on the CPU.

namespace torchblame::detail {

inline constexpr float kUnknownSize = std::numeric_limits<float>::quiet_NaN();

/// A size that may still be on its way from a GPU.
struct DeviceSize {
  /// The result is empty until the size has arrived. This does not wait.
  std::optional<float> read() const;

  float known = kUnknownSize;
  Ticket ticket = 0;
  c10::ScalarType type{};
};

/// Samples each tensor as `scan_sample` does, and waits for nothing. A device that we have no
/// kernels for is measured by `whole_sizes` instead.
std::vector<DeviceSize> start_sampling(std::span<const at::Tensor> tensors);

/// Reads all of each tensor, and waits. The sizes are unknown if the device has died.
std::vector<float> whole_sizes(std::span<const at::Tensor> tensors);

}  // namespace torchblame::detail
