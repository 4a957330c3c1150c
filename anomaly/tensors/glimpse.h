#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include "anomaly/base/progress.h"
#include "anomaly/tensors/tensors.h"

namespace torchblame::detail {

/// A tensor's dtype, device and shape in a few bytes.
struct Form {
  static constexpr std::size_t kMaxRank = 5;

  /// Of a tensor with more dimensions, only their number is known.
  bool has_sizes() const { return rank <= kMaxRank; }
  std::span<const std::int32_t> shape() const {
    return std::span(sizes).first(has_sizes() ? rank : 0);
  }
  c10::Device device() const { return {device_type, device_index}; }
  bool operator==(const Form&) const = default;

  std::array<std::int32_t, kMaxRank> sizes{};
  std::uint8_t rank = 0;
  c10::ScalarType type{};
  c10::DeviceType device_type{};
  c10::DeviceIndex device_index = 0;
};

/// What is noted of a tensor as an op reads or makes it. It refers to nothing, so its addresses can
/// only be compared, and only with those of records that had hold of the storage at that moment.
struct Glimpse {
  /// The result is false, and `storage` is null, unless this is an ordinary strided tensor.
  bool take(const at::Tensor& seen) {
    const c10::TensorImpl& impl = *seen.unsafeGetTensorImpl();
    // Only these, and tensors with symbolic sizes, answer `sizes()` with code of their own.
    constexpr c10::DispatchKeySet kUnusual(
        {c10::DispatchKey::Python, c10::DispatchKey::NestedTensor});
    const bool is_ordinary =
        !impl.key_set().has_any(kUnusual) && !impl.has_symbolic_sizes_strides();
    const c10::StorageImpl* own = is_ordinary ? storage_of(seen) : nullptr;
    storage = own;
    if (own == nullptr) return false;
    const c10::IntArrayRef shape = impl.sizes();
    const c10::Device device = own->device();
    form.sizes = {};
    std::copy_n(shape.data(), std::min(shape.size(), Form::kMaxRank), form.sizes.data());
    form.rank = static_cast<std::uint8_t>(shape.size());
    form.type = impl.dtype().toScalarType();
    form.device_type = device.type();
    form.device_index = device.index();
    tensor = static_cast<std::uint32_t>(reinterpret_cast<std::uintptr_t>(&impl));
    const c10::VariableVersion& counter = impl.version_counter();
    version = counter.enabled() ? static_cast<std::uint16_t>(counter.current_version()) : 0;
    requires_grad = impl.autograd_meta() != nullptr && impl.autograd_meta()->requires_grad();
    return true;
  }

  const void* storage = nullptr;
  Form form;
  std::uint32_t tensor = 0;  ///< These bits of its address tell one view from another.
  std::uint16_t version = 0;
  bool requires_grad = false;
};

/// A tensor at one moment.
struct Sight {
  Glimpse tensor;
  std::uint64_t before = 0;  ///< The makings with lower numbers had been recorded by then.
};

inline Sight sight_of(const at::Tensor& tensor) {
  Sight sight{.before = making_count() + 1};
  sight.tensor.take(tensor);
  return sight;
}

inline TensorFacts facts_of(const Form& form) {
  return {.dtype = name_of(form.type),
          .device = form.device().str(),
          .shape = {form.shape().begin(), form.shape().end()},
          .largest = largest_of(form.type)};
}

}  // namespace torchblame::detail
