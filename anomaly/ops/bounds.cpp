#include "anomaly/ops/bounds.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "anomaly/base/addresses.h"

namespace torchblame::detail {
namespace {

constexpr double kUnknown = std::numeric_limits<double>::infinity();
constexpr double kRounding = 1.02;
constexpr double kHeadroom = 16;
constexpr double kSmallestDivisor = 1e-4;  // A smaller one may round to 0 in float16.
constexpr int kSlotBits = 12;

std::atomic<std::uint32_t> generation{1};

// The addresses, the size and a few words of a storage. A weak reference would be exact, but dead
// storages that stay allocated split the heap, and the process grows.
std::uint32_t fingerprint(const c10::StorageImpl& storage, c10::ScalarType type) {
  const std::byte* data = data_of(storage);
  const std::size_t size = storage.nbytes();
  auto hash = reinterpret_cast<std::uint64_t>(&storage);
  const auto mix = [&](std::uint64_t word) {
    hash = (std::rotl(hash, 29) ^ word) * 0x9e3779b97f4a7c15;
  };
  mix(generation.load(std::memory_order_relaxed) + (static_cast<std::uint64_t>(type) << 32));
  mix(reinterpret_cast<std::uintptr_t>(data) + size);
  for (const std::size_t offset : {std::size_t{0}, size / 3, size - sizeof(hash)}) {
    std::uint64_t word = 0;
    std::memcpy(&word, data + offset, sizeof(word));
    mix(word);
  }
  return static_cast<std::uint32_t>(hash >> 32) | 1;
}

// One word, so that the table needs no lock.
struct alignas(8) Bound {
  float value;                // On all values of a storage.
  std::uint32_t fingerprint;  // Never 0.
};

std::atomic<Bound>& slot_of(const void* storage) {
  static constinit std::array<std::atomic<Bound>, std::size_t{1} << kSlotBits> slots{};
  return slots[hash_address<kSlotBits>(storage)];
}

// The bound from which on a dtype may overflow. 0 for those that get no bounds.
double limit_of(c10::ScalarType type) {
  if (type == c10::kHalf) return 65504 / kHeadroom;
  return type == c10::kFloat || type == c10::kBFloat16 || type == c10::kDouble ? 3e38 / kHeadroom
                                                                               : 0;
}

// The storage of a tensor that can have a bound, else null.
const c10::StorageImpl* boundable_storage(const at::Tensor& tensor) {
  const c10::StorageImpl* storage = plain_storage_of(tensor);
  // Memory that NumPy shares can change at any time, and is known by not being resizable.
  return storage != nullptr && storage->nbytes() >= kMinBoundedBytes && storage->resizable() &&
                 data_of(*storage) != nullptr && limit_of(tensor.scalar_type()) > 0
             ? storage
             : nullptr;
}

double known_bound(const at::Tensor& tensor) {
  const c10::StorageImpl* storage = boundable_storage(tensor);
  if (storage == nullptr) return kUnknown;
  const Bound bound = slot_of(storage).load(std::memory_order_relaxed);
  return bound.fingerprint != 0 && bound.fingerprint == fingerprint(*storage, tensor.scalar_type())
             ? bound.value
             : kUnknown;
}

void remember_bound(const Call& call, const at::Tensor& result, double bound) {
  const c10::StorageImpl* storage = boundable_storage(result);
  if (storage != nullptr &&
      !(result.is_non_overlapping_and_dense() && result.nbytes() == storage->nbytes())) {
    bound = std::max(bound, call.overwritten_bound);
  }
  if (storage == nullptr || !(bound < limit_of(result.scalar_type()))) {
    forget_bound(storage_of(result));
    return;
  }
  slot_of(storage).store({static_cast<float>(bound), fingerprint(*storage, result.scalar_type())},
                         std::memory_order_relaxed);
}

double bound_from(const Scan& scan, c10::ScalarType type) {
  return scan.kinds == 0 && limit_of(type) > 0 ? decode(type, scan.peak) : kUnknown;
}

double bound_of(const Operand& operand, const Call& call, const at::Tensor& result) {
  const at::Tensor& tensor = *operand.tensor;
  const c10::StorageImpl* storage = plain_storage_of(tensor);
  if (storage == nullptr) return kUnknown;
  const c10::ScalarType type = tensor.scalar_type();
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    return std::abs(read_element(type, data_of(*storage)));
  }
  if (type == c10::kBool) return 1;
  if (encoding_of(type) == nullptr) return kUnknown;
  if (operand.access != Access::Read) return call.overwritten_bound;
  if (const double known = known_bound(tensor); known < kUnknown) return known;
  // An operand is worth reading only if that is much faster than reading the result.
  const bool is_denser =
      tensor.is_non_overlapping_and_dense() && !result.is_non_overlapping_and_dense();
  if ((is_denser ? 1 : 4) * tensor.numel() > result.numel()) return kUnknown;
  const auto memory = memory_of(tensor);
  return memory ? bound_from(scan_memory(*memory), type) : kUnknown;
}

// At least the largest magnitude in the result and in what the op computes on the way.
double predict(const Call& call, const at::Tensor& result) {
  double largest = 0;
  double total = 0;
  double product = 1;
  double terms = 1;
  double last = 1;
  for (const Operand& operand : call.operands) {
    if (operand.access == Access::Overwrite) continue;
    last = bound_of(operand, call, result);
    if (!(last < kUnknown)) return kUnknown;
    largest = std::max(largest, last);
    total += last;
    product *= std::max(last, 1.0);
    terms = std::max(terms, static_cast<double>(operand.tensor->numel()));
  }
  double factor = 1;
  for (const Number& number : call.numbers) {
    const double size = std::abs(number.value());
    if (!(size < kUnknown)) return kUnknown;
    factor *= std::max(size, 1.0);
  }
  const bool ends_in_number =
      !call.operands.empty() &&
      call.operands.back().tensor->unsafeGetTensorImpl()->is_wrapped_number();
  switch (call.op.growth) {
    case Growth::Unrecorded:
    case Growth::NoLarger:
      return std::max(largest, factor);
    case Growth::Unit:
      return 1;
    case Growth::Sum:
      return (total + 1) * factor;
    case Growth::Blend:
      return (total + 1) * 2 * std::max(factor, last);
    case Growth::Product:
      return 2 * product * factor;
    case Growth::Cubic:
      return 8 * product * product * product * factor;
    case Growth::SumOfProducts:
      return 4 * terms * product * factor;
    case Growth::Power: {
      const bool is_whole = call.operands.size() == 1 && call.number("exponent") == factor &&
                            factor == std::trunc(factor);
      return is_whole ? std::pow(product, factor) : kUnknown;
    }
    case Growth::Quotient: {
      const double divisor = ends_in_number ? last : std::abs(call.number("other").value_or(0));
      return divisor > kSmallestDivisor ? std::max(largest, 1.0) / std::min(divisor, 1.0)
                                        : kUnknown;
    }
    case Growth::Unknown:
      break;
  }
  return kUnknown;
}

// With `out=`, an op computes in the dtype of its operands, which may be narrower than the
// result's.
double narrowest_limit(const Call& call, const at::Tensor& result) {
  double limit = limit_of(result.scalar_type());
  if (call.op.written == 0 || call.op.only_copies()) return limit;
  for (const Operand& operand : call.operands) {
    if (operand.tensor->scalar_type() == c10::kHalf) limit = std::min(limit, limit_of(c10::kHalf));
  }
  return limit;
}

}  // namespace

void recall_overwritten_bound(Call& call) {
  call.overwritten_bound = known_bound(*call.results[0].tensor);
}

[[gnu::hot]] bool is_bounded(const Call& call, const at::Tensor& result) {
  if (call.op.growth == Growth::Unknown || call.results.size() != 1 ||
      boundable_storage(result) == nullptr) {
    return false;
  }
  const double bound = kRounding * predict(call, result);
  if (!(bound < narrowest_limit(call, result))) return false;
  remember_bound(call, result, call.op.growth == Growth::Unrecorded ? kUnknown : bound);
  return true;
}

[[gnu::hot]] void note_scan(const Call& call, const at::Tensor& result, const Scan& scan,
                            bool is_of_part) {
  const double bound =
      call.op.growth == Growth::Unrecorded ? kUnknown : bound_from(scan, result.scalar_type());
  remember_bound(call, result, is_of_part ? std::max(bound, call.overwritten_bound) : bound);
}

void forget_bound(const void* storage) {
  slot_of(storage).store({}, std::memory_order_relaxed);
}

void forget_bounds() {
  ++generation;
}

}  // namespace torchblame::detail
