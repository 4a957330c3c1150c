#pragma once

#include <ATen/core/Tensor.h>

#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "anomaly/nonfinite/host_copy.h"
#include "anomaly/ops/accelerator.h"

// The largest magnitudes in tensors that are not on the CPU.

namespace torchblame::detail {

inline constexpr float kUnknownSize = std::numeric_limits<float>::quiet_NaN();

/// A size that may still be on its way from a GPU.
struct DeviceSize {
  /// The result is empty until the size has arrived. This does not wait.
  std::optional<float> read() const;

  Ticket ticket = 0;
  c10::ScalarType type{};
  /// Without our kernels, the size is the value at `position` in this copy.
  std::shared_ptr<const HostCopy> peaks;
  std::size_t position = 0;
};

/// Samples each tensor as `scan_sample` does, and waits for nothing. On a device that we have no
/// kernels for, torch reads all of it. The size of an undefined tensor is unknown.
std::vector<DeviceSize> start_sampling(std::span<const at::Tensor> tensors);

/// Does the same, and waits.
std::vector<float> sample_now(std::span<const at::Tensor> tensors);

/// Reads all of each tensor, and waits. The sizes are unknown if the device has died.
std::vector<float> whole_sizes(std::span<const at::Tensor> tensors);

}  // namespace torchblame::detail
