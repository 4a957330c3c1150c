#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/accumulate.h>

#include <vector>

#include "anomaly/tensors/form.h"

namespace torchblame::detail {

/// Where a tensor's values lie, for reading them later if they are still there. It refers to the
/// storage alone, because `torch.utils.swap_tensors` refuses a tensor that has a weak reference.
class WeakView {
 public:
  explicit WeakView(const Memory& memory);
  /// This is for a tensor that has no values to be read, of which only the shape is kept.
  explicit WeakView(const at::Tensor& tensor);

  /// This is for a tensor that is only known from a record.
  WeakView(WeakStorage storage, std::size_t storage_bytes, Form form, c10::IntArrayRef strides,
           std::int64_t offset, bool is_dense);

  /// A new plain tensor over the same values. It is undefined once the storage has been freed.
  at::Tensor lock() const;
  /// A plain tensor that lies in `storage` as the values lay in theirs.
  at::Tensor over(c10::Storage storage) const;

  const WeakStorage& storage() const { return storage_; }
  const Region& region() const { return region_; }
  std::size_t storage_bytes() const { return storage_bytes_; }
  c10::ScalarType type() const { return type_; }
  c10::Device device() const { return device_; }
  c10::IntArrayRef sizes() const { return sizes_; }
  std::int64_t numel() const { return c10::multiply_integers(sizes_); }

  bool has_layout_of(const at::Tensor& tensor) const;
  /// These two compare views of one storage.
  bool has_values_of(const WeakView& other) const;
  bool contains(const WeakView& other) const;

 private:
  WeakStorage storage_;
  Region region_;
  std::size_t storage_bytes_ = 0;
  c10::ScalarType type_;
  c10::Device device_;
  std::int64_t offset_ = 0;
  c10::DimVector sizes_;
  c10::DimVector strides_;
};

/// The view has only the shape of a tensor whose values cannot be reached.
WeakView weak_view_of(const at::Tensor& tensor);

/// A view of each part of `tensor` that has values.
std::vector<WeakView> weak_views_of(const at::Tensor& tensor);

/// The tensors of those views whose storages are still alive.
std::vector<at::Tensor> lock_living(std::span<const WeakView> views);

}  // namespace torchblame::detail
