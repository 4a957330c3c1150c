#pragma once

#include <torch/csrc/autograd/variable.h>

#include <cstring>
#include <new>

#include "anomaly/record/records.h"

// Writes the record of one tensor. This runs for each tensor of each op, and so is all inline.

namespace torchblame::detail {

/// A storage on the host up to this size may be kept as bytes.
inline constexpr std::size_t kMaxConstantBytes = 1024;

/// The writer may touch this many bytes beyond a record.
inline constexpr std::size_t kWriterSlack = 4 * sizeof(std::int64_t);

/// No record of `tensor` is longer than this, apart from the bytes of a constant.
template <bool kInFull>
std::size_t longest_record_of(const at::Tensor& tensor) {
  const std::size_t sizes =
      sizes_and_strides_of(*tensor.unsafeGetTensorImpl()).size() * sizeof(std::int64_t);
  return sizeof(TensorRecord) + (kInFull ? (2 * sizes) + sizeof(Placement) : sizes);
}

// A copy of a fixed length takes two instructions, and torch has room for that many in any tensor.
inline void write_numbers(std::byte*& at, const std::int64_t* numbers, std::size_t count) {
  static_assert(kWriterSlack <= C10_SIZES_AND_STRIDES_MAX_INLINE_SIZE * sizeof(*numbers));
  const std::size_t bytes = count * sizeof(*numbers);
  if (bytes <= kWriterSlack) {
    std::memcpy(at, numbers, kWriterSlack);
  } else {
    std::memcpy(at, numbers, bytes);
  }
  at += bytes;
}

// This reads autograd's fields itself, as each of torch's accessors is a virtual call.
template <bool kInFull>
unsigned autograd_flags_of(const at::Tensor& tensor) {
  namespace autograd = torch::autograd;
  const auto* meta =
      static_cast<autograd::AutogradMeta*>(tensor.unsafeGetTensorImpl()->autograd_meta());
  if (meta == nullptr) return 0;
  unsigned flags = 0;
  if (meta->grad_fn_) {
    flags = TensorRecord::kRequiresGrad | TensorRecord::kHasNode;
  } else if (meta->requires_grad_) {
    flags = TensorRecord::kRequiresGrad | TensorRecord::kIsLeaf;
  }
  const auto* view =
      meta->is_view_ ? static_cast<const autograd::DifferentiableViewMeta*>(meta) : nullptr;
  if (view == nullptr || !view->has_bw_view()) return flags;
  const at::Tensor& base = view->get_backward_view().base_;
  if (flags == 0 && base.requires_grad()) flags = TensorRecord::kRequiresGrad;
  if (kInFull && is_parameter(base)) flags |= TensorRecord::kViewsLeaf;
  if (kInFull && sizes_and_strides_of(*base.unsafeGetTensorImpl()).size() == 1)
    flags |= TensorRecord::kViewsVector;
  const bool has_lazy_sign = tensor.is_conj() || tensor.is_neg();
  return flags | TensorRecord::kIsView | (has_lazy_sign ? TensorRecord::kHasLazySign : 0);
}

inline unsigned layout_flags_of(const at::Tensor& tensor, bool is_view) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  unsigned flags = TensorRecord::kIsFull;
  if (impl.is_wrapped_number()) flags |= TensorRecord::kIsNumber;
  if (impl.is_non_overlapping_and_dense()) flags |= TensorRecord::kIsDense;
  const Viewing viewing = is_view || tensor.is_inference() ? viewing_of(tensor) : Viewing::Whole;
  if (viewing == Viewing::Transposed) flags |= TensorRecord::kViewsTransposed;
  if (viewing == Viewing::Otherwise) flags |= TensorRecord::kViewsOtherwise;
  return flags;
}

/// The first value of a tensor on the CPU, and NaN for any other.
inline double first_value_of(const at::Tensor& tensor) {
  const auto memory = memory_of(tensor);
  return memory && memory->on_cpu() ? element_at(*memory, 0)
                                    : std::numeric_limits<double>::quiet_NaN();
}

/// A hash of a few words of a storage on the host, by which a refill of shared memory is noticed.
[[gnu::noinline]] inline std::uint32_t digest_of(const c10::StorageImpl& storage) {
  constexpr std::size_t kSamples = 32;
  const std::byte* data = storage.device_type() == c10::kCPU ? data_of(storage) : nullptr;
  const std::size_t words = data == nullptr ? 0 : storage.nbytes() / sizeof(std::uint32_t);
  std::uint64_t hash = 0;
  for (std::size_t at = 0; at < words; at += (words / kSamples) | 1) {
    std::uint32_t word = 0;
    std::memcpy(&word, data + (at * sizeof(word)), sizeof(word));
    hash = (hash ^ word) * 0x9e3779b97f4a7c15;
  }
  return static_cast<std::uint32_t>(hash >> 32) | 1;
}

/// What a full record keeps of a tensor's values.
enum class Keeping : std::uint8_t { Nothing, Scalar, Bytes };

/// Writes the record of a tensor, and moves `at` past it.
template <bool kInFull>
[[gnu::always_inline]] inline TensorRecord& write_tensor(std::byte*& at, const Operand& operand,
                                                         Act act, Keeping keeping) {
  const at::Tensor& tensor = *operand.tensor;
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const c10::StorageImpl* storage = ordinary_storage_of(impl);
  unsigned flags = autograd_flags_of<kInFull>(tensor);
  auto& record = *new (at) TensorRecord{.storage = storage,
                                        .view = ViewId(impl),
                                        .column = operand.column,
                                        .argument = static_cast<std::uint8_t>(operand.argument),
                                        .access = operand.access,
                                        .act = act};
  at += sizeof(record);
  if (storage == nullptr) [[unlikely]] {
    // A subclass may answer `numel` in Python, which must not run under the lock of the log.
    const bool is_scalar = !impl.is_nested() && !impl.has_symbolic_sizes_strides() &&
                           c10::multiply_integers(sizes_and_strides_of(impl).sizes_arrayref()) == 1;
    record.flags = flags | (is_scalar ? TensorRecord::kIsScalar : 0);
    return record;
  }
  const c10::impl::SizesAndStrides& shape = sizes_and_strides_of(impl);
  if (may_be_shared(*storage)) [[unlikely]]
    flags |= TensorRecord::kIsShared;
  record.type = impl.dtype().toScalarType();
  record.device_type = storage->device().type();
  record.device_index = storage->device().index();
  record.rank = static_cast<std::uint8_t>(shape.size());
  write_numbers(at, shape.sizes_data(), shape.size());
  if constexpr (kInFull) {
    flags |= layout_flags_of(tensor, (flags & TensorRecord::kIsView) != 0);
    write_numbers(at, shape.strides_data(), shape.size());
    const bool has_scalar = keeping != Keeping::Nothing && impl.numel() == 1;
    const std::size_t bytes = storage->nbytes();
    double scalar = has_scalar ? first_value_of(tensor) : std::numeric_limits<double>::quiet_NaN();
    if ((flags & TensorRecord::kIsShared) != 0 && impl.numel() > 1) [[unlikely]]
      scalar = digest_of(*storage);
    new (at) Placement{impl.storage_offset(), bytes, scalar};
    at += sizeof(Placement);
    if (keeping == Keeping::Bytes) {
      flags |= TensorRecord::kHasBytes;
      std::memcpy(at, data_of(*storage), bytes);
      at += (bytes + 7) / 8 * 8;
    }
  }
  record.flags = flags;
  return record;
}

}  // namespace torchblame::detail
