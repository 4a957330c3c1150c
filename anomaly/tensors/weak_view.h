#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "anomaly/tensors/tensors.h"

namespace torchblame::detail {

/// Where a tensor's values lie, for reading them later if they are still there. It refers to the
/// storage alone, because `torch.utils.swap_tensors` refuses a tensor that has a weak reference.
class WeakView {
 public:
  explicit WeakView(const Memory& memory);

  /// A new plain tensor over the same values. It is undefined once the storage has been freed.
  at::Tensor lock() const;
  const WeakStorage& storage() const { return storage_; }

 private:
  WeakStorage storage_;
  c10::ScalarType type_;
  std::int64_t offset_;
  c10::DimVector sizes_;
  c10::DimVector strides_;
};

/// A view of each part of `tensor` that has values.
std::vector<WeakView> weak_views_of(const at::Tensor& tensor);

/// The tensors of those views whose storages are still alive.
std::vector<at::Tensor> lock_living(std::span<const WeakView> views);

}  // namespace torchblame::detail
