#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "anomaly/tensors/scan.h"

namespace torchblame::detail {

/// The bits that a small tensor has now. Those of a GPU's arrive later, and nobody waits for them.
class HostCopy {
 public:
  static constexpr std::int64_t kMaxValues = 65536;

  /// The result is empty for a tensor that is larger, has gaps, or lies on another kind of device.
  static std::optional<HostCopy> of(const at::Tensor& tensor);

  /// Nothing arrives from a context that has died.
  bool has_arrived() const;
  /// These may be asked once it has.
  bool is_all_zero() const;
  bool has_bits_of(const HostCopy& other) const;
  double value_at(std::size_t position) const;
  std::vector<double> values() const;

 private:
  struct Transfer;

  std::span<const std::byte> bytes() const;

  const Encoding* encoding_ = nullptr;
  c10::ScalarType type_{};
  std::vector<std::byte> from_cpu_;
  std::shared_ptr<Transfer> from_gpu_;
};

}  // namespace torchblame::detail
