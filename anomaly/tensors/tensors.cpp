#include "anomaly/tensors/tensors.h"

#include <ATen/LegacyBatchedTensorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <ranges>

#include "anomaly/base/frontend.h"
#include "anomaly/base/shared_state.h"

namespace torchblame::detail {
namespace {

using c10::DispatchKey;
using WeakImpl = c10::weak_intrusive_ptr<c10::StorageImpl>;

constexpr std::int64_t kParallelGrainBytes = 131072;

c10::StorageImpl* as_storage(const void* storage) {
  return const_cast<c10::StorageImpl*>(static_cast<const c10::StorageImpl*>(storage));
}

// Tensors whose sizes and strides do not describe values in their storage.
constexpr c10::DispatchKeySet kIndirect({DispatchKey::Functionalize, DispatchKey::ZeroTensor,
                                         DispatchKey::FuncTorchBatched, DispatchKey::Batched,
                                         DispatchKey::FuncTorchGradWrapper});

const c10::TensorImpl* strided_part(const c10::TensorImpl* impl) {
  const c10::DispatchKeySet keys = impl->key_set();
  if (keys.has_any(kIndirect)) return nullptr;
  if (keys.has(DispatchKey::Dense) && !impl->is_nested()) return impl;
  const at::Tensor values = sparse_values(*impl);
  return values.defined() ? values.unsafeGetTensorImpl() : nullptr;
}

template <class T>
double read(const std::byte* at) {
  T value;
  std::memcpy(static_cast<void*>(&value), at, sizeof(T));
  if constexpr (c10::is_complex<T>::value) {
    const auto real = static_cast<double>(value.real());
    const auto imag = static_cast<double>(value.imag());
    if (std::isnan(imag) || (std::isfinite(real) && !std::isfinite(imag))) return imag;
    return std::isfinite(real) ? std::hypot(real, imag) : real;
  } else {
    return static_cast<double>(value);
  }
}

struct TypeFacts {
  const char* name = nullptr;
  double (*read)(const std::byte*) = nullptr;
  double largest = 0;
};

template <class T>
TypeFacts type_facts(const char* name) {
  using Real = typename c10::scalar_value_type<T>::type;
  if constexpr (std::is_integral_v<Real>) {
    return {name, read<T>, 0};
  } else {
    return {name, read<T>, static_cast<double>(std::numeric_limits<Real>::max())};
  }
}

TypeFacts facts_of_type(c10::ScalarType type) {
  // clang-format off
  switch (type) {
    case c10::kFloat: return type_facts<float>("float32");
    case c10::kDouble: return type_facts<double>("float64");
    case c10::kHalf: return type_facts<c10::Half>("float16");
    case c10::kBFloat16: return type_facts<c10::BFloat16>("bfloat16");
    case c10::kComplexHalf: return type_facts<c10::complex<c10::Half>>("complex32");
    case c10::kComplexFloat: return type_facts<c10::complex<float>>("complex64");
    case c10::kComplexDouble: return type_facts<c10::complex<double>>("complex128");
    case c10::kFloat8_e5m2: return type_facts<c10::Float8_e5m2>("float8_e5m2");
    case c10::kFloat8_e4m3fn: return type_facts<c10::Float8_e4m3fn>("float8_e4m3fn");
    case c10::kFloat8_e5m2fnuz: return type_facts<c10::Float8_e5m2fnuz>("float8_e5m2fnuz");
    case c10::kFloat8_e4m3fnuz: return type_facts<c10::Float8_e4m3fnuz>("float8_e4m3fnuz");
    case c10::kFloat8_e8m0fnu: return type_facts<c10::Float8_e8m0fnu>("float8_e8m0fnu");
    case c10::kLong: return type_facts<std::int64_t>("int64");
    case c10::kInt: return type_facts<std::int32_t>("int32");
    case c10::kShort: return type_facts<std::int16_t>("int16");
    case c10::kChar: return type_facts<std::int8_t>("int8");
    case c10::kByte: return type_facts<std::uint8_t>("uint8");
    case c10::kBool: return type_facts<std::uint8_t>("bool");
    default: return {c10::toString(type)};
  }
  // clang-format on
}

// This counts the rows that hold each kind, and those that hold either Inf.
class RowCounter {
 public:
  void add(Kinds kind, std::int64_t row, std::int64_t column) {
    for (auto& [rows, last] : counts_) {
      if ((rows.kinds & kind) == 0) continue;
      rows.column = rows.count == 0 || rows.column == column ? std::optional(column) : std::nullopt;
      if (std::exchange(last, row) == row) continue;
      ++rows.count;
      if (rows.first.size() < Rows::kMaxListed) rows.first.push_back(row);
    }
  }

  std::vector<Rows> found() const {
    std::vector<Rows> found;
    for (const Count& each : counts_) {
      if (each.rows.count > 0) found.push_back(each.rows);
    }
    return found;
  }

 private:
  struct Count {
    Rows rows;
    std::int64_t last = -1;
  };
  std::array<Count, 4> counts_{{{{kNaN}}, {{kPosInf}}, {{kNegInf}}, {{kInfs}}}};
};

Census take_census(const Memory& memory, bool has_rows) {
  Census census;
  const auto reader = facts_of_type(memory.type).read;
  const auto width = static_cast<std::int64_t>(c10::elementSize(memory.type));
  const std::int64_t row_length = has_rows ? memory.impl->numel() / memory.layout.sizes[0] : 0;
  double low = std::numeric_limits<double>::infinity();
  double high = -low;
  std::int64_t index = 0;
  RowCounter rows;
  each_element(memory.layout, [&](std::int64_t offset) {
    const double value = reader(memory.layout.data + (offset * width));
    if (const Kinds kind = kinds_of(value); kind == 0) {
      low = std::min(low, value);
      high = std::max(high, value);
    } else {
      census.nans += kind == kNaN ? 1 : 0;
      census.pos_infs += kind == kPosInf ? 1 : 0;
      census.neg_infs += kind == kNegInf ? 1 : 0;
      if (has_rows) rows.add(kind, index / row_length, index % memory.impl->sizes().back());
    }
    ++index;
    return true;
  });
  census.rows = rows.found();
  if (low <= high) std::tie(census.min, census.max) = std::pair(low, high);
  return census;
}

}  // namespace

const StorageTraits kStorageTraits{
    [](const void* storage) {
      c10::raw::weak_intrusive_ptr::incref(as_storage(storage));
      return host_bytes_of(*as_storage(storage));
    },
    [](const void* storage) { WeakImpl::reclaim(as_storage(storage)); },
    [](const void* storage) {
      WeakImpl weak = WeakImpl::reclaim(as_storage(storage));
      const bool alive = !weak.expired();
      weak.release();
      return alive;
    }};

WeakStorage weak_storage_of(const at::Tensor& tensor) {
  // To free a storage of a symbolic size takes the GIL, which a sweep must not wait for.
  const bool is_plain = tensor.defined() && storage_of(tensor) != nullptr &&
                        !storage_of(tensor)->sym_nbytes().is_heap_allocated();
  return refer_to(is_plain ? storage_of(tensor) : nullptr, &kStorageTraits);
}

const char* name_of(c10::ScalarType type) {
  return facts_of_type(type).name;
}

double largest_of(c10::ScalarType type) {
  return facts_of_type(type).largest;
}

[[gnu::hot, gnu::flatten]] std::optional<Memory> memory_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return std::nullopt;
  const c10::TensorImpl* impl = strided_part(tensor.unsafeGetTensorImpl());
  if (impl == nullptr || impl->has_symbolic_sizes_strides()) return std::nullopt;
  // Subclasses that wrap other tensors, and fake ones, have a storage without data.
  const c10::StorageImpl* storage = impl->unsafe_storage().unsafeGetStorageImpl();
  if (storage == nullptr || storage->device_type() == c10::kMeta) return std::nullopt;
  const std::byte* base = data_of(*storage);
  if (base == nullptr || impl->numel() == 0) return std::nullopt;

  const c10::IntArrayRef sizes = impl->sizes();
  const c10::IntArrayRef strides = impl->strides();
  const auto width = static_cast<std::int64_t>(impl->itemsize());
  Region region{storage,
                &kStorageTraits,
                impl->storage_offset() * width,
                0,
                impl->is_non_overlapping_and_dense(),
                impl->numel()};
  region.end = region.begin + ((region.dense ? impl->numel() : extent_of(sizes, strides)) * width);
  if (std::cmp_greater(region.end, storage->nbytes())) return std::nullopt;

  const c10::ScalarType type = impl->dtype().toScalarType();
  return Memory{impl,
                type,
                {base + region.begin,
                 encoding_of(type),
                 c10::isComplexType(type) ? 2 : 1,
                 {sizes.data(), sizes.size()},
                 {strides.data(), strides.size()}},
                region};
}

std::vector<at::Tensor> unwrapped(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  if (const auto* batched = at::maybeGetBatchedImpl(tensor)) return unwrapped(batched->value());
  const c10::DispatchKeySet keys = tensor.key_set();
  if (!(keys.has(DispatchKey::Python) || keys.has_any(kIndirect)) || memory_of(tensor))
    return {tensor};
  std::vector<at::Tensor> parts;
  for (const at::Tensor& inner : frontend().inner_tensors(tensor)) {
    std::ranges::move(unwrapped(inner), std::back_inserter(parts));
  }
  return parts.empty() ? std::vector{tensor} : parts;
}

Scan scan_memory(const Memory& memory) {
  const Layout& layout = memory.layout;
  if (!memory.region.dense) return scan(layout);
  const Encoding& encoding = *layout.encoding;
  const std::int64_t bytes = memory.region.end - memory.region.begin;
  const std::int64_t count = memory.impl->numel() * layout.lanes;
  // OpenMP hangs in a forked child if the parent has used it.
  if (bytes < 2 * kParallelGrainBytes || in_forked_child()) {
    return scan_dense(layout.data, count, encoding);
  }
  return at::parallel_reduce(
      0, count, kParallelGrainBytes / encoding.width, Scan{},
      [&](std::int64_t begin, std::int64_t end, Scan /*identity*/) {
        return scan_dense(layout.data + (begin * encoding.width), end - begin, encoding);
      },
      [](Scan a, Scan b) {
        a.merge(b);
        return a;
      });
}

double read_element(c10::ScalarType type, const std::byte* at) {
  const auto reader = facts_of_type(type).read;
  return reader == nullptr ? 0 : reader(at);
}

double element_at(const Memory& memory, std::int64_t offset) {
  const auto width = static_cast<std::int64_t>(c10::elementSize(memory.type));
  return read_element(memory.type, memory.layout.data + (offset * width));
}

double decode(c10::ScalarType type, std::uint64_t bits) {
  static_assert(std::endian::native == std::endian::little);
  return read_element(type, reinterpret_cast<const std::byte*>(&bits));
}

std::vector<std::int64_t> unravel(std::int64_t index, std::span<const std::int64_t> sizes) {
  std::vector<std::int64_t> coordinates(sizes.size());
  for (std::size_t dim = sizes.size(); dim-- > 0; index /= sizes[dim]) {
    coordinates[dim] = index % sizes[dim];
  }
  return coordinates;
}

TensorFacts facts_of(const at::Tensor& tensor, std::string argument, std::int64_t census_limit) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const TypeFacts type = facts_of_type(tensor.scalar_type());
  TensorFacts facts;
  facts.argument = std::move(argument);
  facts.dtype = type.name;
  facts.device = impl.is_cpu() ? "cpu" : impl.device().str();
  facts.largest = type.largest;
  facts.is_complex = tensor.is_complex();
  facts.is_number = impl.is_wrapped_number();
  if (!impl.is_nested() && !impl.has_symbolic_sizes_strides()) facts.shape = impl.sizes().vec();
  facts.is_inference = tensor.is_inference();
  facts.is_parameter = is_parameter(tensor) || is_parameter(base_of(tensor));
  facts.storage = weak_storage_of(tensor);
  const auto memory = memory_of(tensor);
  if (memory && memory->impl == &impl) facts.viewing = viewing_of(tensor);
  if (!memory || !memory->on_cpu() || type.read == nullptr) return facts;
  if (facts.is_number) facts.witness = element_at(*memory, 0);
  if (memory->impl->numel() <= census_limit) {
    facts.census = take_census(*memory, memory->impl == &impl && impl.dim() > 0);
  }
  return facts;
}

at::Tensor sparse_values(const c10::TensorImpl& impl) {
  if (const auto* coo = dynamic_cast<const at::SparseTensorImpl*>(&impl)) return coo->values();
  const auto* compressed = dynamic_cast<const at::SparseCsrTensorImpl*>(&impl);
  return compressed == nullptr ? at::Tensor() : compressed->values();
}

bool is_parameter(const at::TensorBase& tensor) {
  const auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
  return meta != nullptr && meta->requires_grad_ && !meta->grad_fn_;
}

Viewing viewing_of(const at::Tensor& tensor) {
  const c10::TensorImpl& own = *tensor.unsafeGetTensorImpl();
  const c10::TensorImpl& base = *base_of(tensor).unsafeGetTensorImpl();
  if (&base == &own) {
    // torch does not track the views of an inference tensor.
    const bool is_part = tensor.is_inference() && tensor.nbytes() != storage_of(tensor)->nbytes();
    return is_part ? Viewing::Otherwise : Viewing::Whole;
  }
  if (base.is_nested() || base.has_symbolic_sizes_strides() ||
      !base.key_set().has(DispatchKey::Dense) || base.is_python_dispatch())
    return Viewing::Otherwise;
  if (base.sizes() == own.sizes() && base.strides() == own.strides()) return Viewing::Whole;
  const bool is_transposed = own.dim() == 2 &&
                             std::ranges::equal(own.sizes(), base.sizes() | std::views::reverse) &&
                             own.stride(0) == base.stride(1);
  return is_transposed ? Viewing::Transposed : Viewing::Otherwise;
}

}  // namespace torchblame::detail
