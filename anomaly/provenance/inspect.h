#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>
#include <vector>

#include "anomaly/provenance/origin.h"

namespace torchblame::detail {

struct BadTensor {
  std::size_t index;  ///< Among the tensors inspected.
  at::Tensor part;    ///< The plain tensor that holds the values.
  Census census;      ///< Only the counts, and on the CPU only whether there are any.
  Origins origins;
};

struct Inspection {
  std::vector<BadTensor> bad;
  std::vector<std::optional<double>> scalars;  ///< The value of each tensor with one element.
  std::size_t unreadable = 0;

  /// The bad with the likeliest culprit among those from `first` up to `last`, or null.
  const BadTensor* worst(std::size_t first = 0, std::size_t last = SIZE_MAX) const;
};

/// What a report calls the reader of the tensors that a backward call inspects.
const OpInfo& backward_reader();

/// Looks for non-finite values in tensors of any kind, on any device, with at most one wait.
Inspection inspect(std::span<const at::Tensor> tensors, const OpInfo& reader);

}  // namespace torchblame::detail
