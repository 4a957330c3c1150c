#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "anomaly/tensors/scan.h"
#include "anomaly/tensors/storages.h"

// Tensors as plain memory. Nothing here runs an op: ops fail on unusual tensors, and are visible.

namespace torchblame::detail {

/// Null for a dtype that cannot be non-finite.
constexpr const Encoding* encoding_of(c10::ScalarType type) {
  switch (type) {
    case c10::kFloat:
    case c10::kComplexFloat:
      return &kFloat32;
    case c10::kBFloat16:
      return &kBFloat16;
    case c10::kHalf:
    case c10::kComplexHalf:
      return &kFloat16;
    case c10::kDouble:
    case c10::kComplexDouble:
      return &kFloat64;
    case c10::kFloat8_e5m2:
      return &kFloat8E5M2;
    case c10::kFloat8_e4m3fn:
      return &kFloat8E4M3;
    case c10::kFloat8_e5m2fnuz:
    case c10::kFloat8_e4m3fnuz:
      return &kFloat8Fnuz;
    case c10::kFloat8_e8m0fnu:
      return &kFloat8E8M0;
    default:
      return nullptr;
  }
}

/// An example is "float32".
const char* name_of(c10::ScalarType type);

/// The largest finite value of a floating-point or complex dtype, else 0.
double largest_of(c10::ScalarType type);

/// The storage of a tensor that has one, as an identity.
inline const c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

inline std::size_t host_bytes_of(const c10::StorageImpl& storage) {
  return storage.device_type() == c10::kCPU ? storage.nbytes() : 0;
}

/// These are the operations on torch's own storages.
extern const StorageTraits kStorageTraits;

/// The result is empty for a tensor that has no storage.
WeakStorage weak_storage_of(const at::Tensor& tensor);

/// The storage of an ordinary strided tensor on the CPU, else null.
inline const c10::StorageImpl* plain_storage_of(const at::Tensor& tensor) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet kPlain({DispatchKey::CPU, DispatchKey::AutogradCPU,
                                        DispatchKey::ADInplaceOrView, DispatchKey::AutocastCPU});
  return kPlain.isSupersetOf(tensor.key_set()) &&
                 !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides()
             ? storage_of(tensor)
             : nullptr;
}

/// Unlike `data()`, this neither throws nor copies a lazily cloned storage.
inline const std::byte* data_of(const c10::StorageImpl& storage) {
  return static_cast<const std::byte*>(
      const_cast<c10::StorageImpl&>(storage)._mutable_data_ptr_no_checks().get());
}

/// The elements of a tensor on any device. Valid while the tensor lives and keeps its shape.
struct Memory {
  const c10::TensorImpl* impl;  ///< The strided tensor that holds them: a sparse tensor's values.
  c10::ScalarType type;
  Layout layout;  ///< Its `encoding` is null for integers.
  Region region;

  bool on_cpu() const { return impl->is_cpu(); }
  bool is_floating() const { return layout.encoding != nullptr; }
};

inline bool covers_storage(const Memory& memory) {
  const Region& region = memory.region;
  return region.dense && region.begin == 0 &&
         std::cmp_equal(region.end, static_cast<const c10::StorageImpl*>(region.storage)->nbytes());
}

/// How many elements lie from the first of a strided tensor to its last, counting both.
inline std::int64_t extent_of(c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  std::int64_t extent = 1;
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) extent += (sizes[dim] - 1) * strides[dim];
  return extent;
}

/// Empty for a tensor with no elements, or none that can be reached: fake, meta, mkldnn, freed.
std::optional<Memory> memory_of(const at::Tensor& tensor);

/// The plain tensors inside the wrappers of `torch.func` and of tensor subclasses.
std::vector<at::Tensor> unwrapped(const at::Tensor& tensor);

/// Scans floating-point memory on the CPU, on torch's threads if it is large.
Scan scan_memory(const Memory& memory);

/// Of a complex number this gives a part that is not finite, or else its size.
double read_element(c10::ScalarType type, const std::byte* at);

/// The element at `offset` on the CPU.
double element_at(const Memory& memory, std::int64_t offset);

/// The value of an element whose bytes are the low ones of `bits`.
double decode(c10::ScalarType type, std::uint64_t bits);

/// Calls `visit(offset)` for each element in row-major order, until it returns false.
template <class Visit>
void each_element(const Layout& layout, Visit visit) {
  const std::size_t outer = layout.sizes.empty() ? 0 : layout.sizes.size() - 1;
  const std::int64_t length = layout.sizes.empty() ? 1 : layout.sizes[outer];
  const std::int64_t step = layout.sizes.empty() ? 0 : layout.strides[outer];
  c10::SmallVector<std::int64_t, 8> index{0};  // GCC 12 warns if an empty one grows.
  index.resize(outer);
  for (std::int64_t offset = 0;;) {
    for (std::int64_t i = 0; i < length; ++i) {
      if (!visit(offset + (i * step))) return;
    }
    std::size_t dim = outer;
    for (; dim > 0 && ++index[dim - 1] == layout.sizes[dim - 1]; --dim) {
      offset -= (layout.sizes[dim - 1] - 1) * layout.strides[dim - 1];
      index[dim - 1] = 0;
    }
    if (dim == 0) return;
    offset += layout.strides[dim - 1];
  }
}

/// The coordinates of the element that is number `index` in row-major order.
std::vector<std::int64_t> unravel(std::int64_t index, std::span<const std::int64_t> sizes);

/// Shape, dtype and device, and for a readable tensor of up to `census_limit` elements, its values.
TensorFacts facts_of(const at::Tensor& tensor, std::string argument, std::int64_t census_limit);

inline constexpr std::int64_t kAnySize = std::numeric_limits<std::int64_t>::max();

inline bool is_scalar(const at::Tensor& tensor) {
  return !tensor.is_nested() && !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides() &&
         tensor.numel() == 1;
}

/// The strided tensor that holds the values of a sparse one. It is undefined for any other.
at::Tensor sparse_values(const c10::TensorImpl& impl);

/// This is for a strided tensor that has values.
Viewing viewing_of(const at::Tensor& tensor);

/// True for a leaf that requires grad.
bool is_parameter(const at::TensorBase& tensor);

inline const at::TensorBase& base_of(const at::TensorBase& tensor) {
  return tensor.is_view() ? tensor._base() : tensor;  // NOLINT(*-return-const-ref-from-parameter)
}

}  // namespace torchblame::detail
