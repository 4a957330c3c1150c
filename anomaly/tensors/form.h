#pragma once

#include <cstdint>

#include "anomaly/base/progress.h"
#include "anomaly/base/torch_compat.h"
#include "anomaly/tensors/tensors.h"

namespace torchblame::detail {

/// A tensor's dtype, device and shape.
struct Form {
  std::span<const std::int64_t> shape() const { return sizes; }
  std::int64_t rank() const { return std::ssize(sizes); }
  bool operator==(const Form&) const = default;

  c10::DimVector sizes;
  c10::ScalarType type{};
  c10::Device device = c10::kCPU;
};

inline TensorFacts facts_of(const Form& form) {
  return {.dtype = name_of(form.type),
          .device = form.device.str(),
          .shape = {form.sizes.begin(), form.sizes.end()},
          .largest = largest_of(form.type)};
}

/// The storage of a strided tensor whose sizes are plain numbers, and null for any other tensor.
inline const c10::StorageImpl* ordinary_storage_of(const c10::TensorImpl& tensor) {
  constexpr std::size_t kMaxRank = 255;  // No op of torch's computes with more than 64.
  // Only these, and tensors with symbolic sizes, answer `sizes()` with code of their own.
  constexpr c10::DispatchKeySet kUnusual(
      {c10::DispatchKey::Python, c10::DispatchKey::NestedTensor});
  if (tensor.key_set().has_any(kUnusual) || tensor.has_symbolic_sizes_strides() ||
      sizes_and_strides_of(tensor).size() > kMaxRank)
    return nullptr;
  // To free a storage of a symbolic size takes the GIL, which the log must not wait for.
  const c10::StorageImpl* storage = tensor.unsafe_storage().unsafeGetStorageImpl();
  return storage != nullptr && storage->device_type() == c10::kMeta &&
                 storage->sym_nbytes().is_heap_allocated()
             ? nullptr
             : storage;
}

/// What tells a tensor from the other views of its storage, and from itself after a write.
struct ViewId {
  ViewId() = default;
  explicit ViewId(const c10::TensorImpl& seen)
      : tensor(static_cast<std::uint32_t>(reinterpret_cast<std::uintptr_t>(&seen))) {
    const c10::VariableVersion& counter = seen.version_counter();
    if (counter.enabled()) version = counter.current_version();
  }

  std::uint32_t tensor = 0;  ///< These are the low bits of its address.
  std::uint32_t version = 0;
};

/// True if NumPy or another process may write to a storage, which no version counts. torch gives up
/// resizing a storage, or its allocator, as it shares it. One that was loaded looks the same.
inline bool may_be_shared(const c10::StorageImpl& storage) {
  return !storage.resizable() || storage.allocator() == nullptr;
}

/// A tensor at one moment, by which it can later be looked up in the log. This refers to nothing.
struct SeenTensor {
  const void* storage = nullptr;  ///< This is null unless the tensor is ordinary.
  std::uint64_t tick = 0;
  ViewId view;
  Form form;
  bool requires_grad = false;
  bool is_shared = false;
};

inline SeenTensor seen_now(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const c10::StorageImpl* storage = ordinary_storage_of(impl);
  if (storage == nullptr) return {};
  return {storage,
          next_tick(),
          ViewId(impl),
          {c10::DimVector(impl.sizes()), tensor.scalar_type(), storage->device()},
          tensor.requires_grad(),
          may_be_shared(*storage)};
}

}  // namespace torchblame::detail
