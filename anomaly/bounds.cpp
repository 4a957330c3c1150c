#include "anomaly/bounds.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "anomaly/tag_table.h"
#include "exceptions/shared_state.h"

namespace torchblame::detail {
namespace {

constexpr double kUnknown = std::numeric_limits<double>::infinity();
constexpr double kRounding = 1.02;
constexpr double kHeadroom = 16;
constexpr double kSmallestDivisor = 1e-4;  // A smaller one may round to 0 in float16.
constexpr int kSlotBits = 11;

std::atomic<std::uint32_t> generation{1};

const c10::StorageImpl& storage_in(const Memory& memory) {
  return *static_cast<const c10::StorageImpl*>(memory.region.storage);
}

// The addresses, the size and a few words of a storage. A weak reference would be exact, but dead
// storages that stay allocated split the heap, and the process grows.
std::uint64_t fingerprint(const Memory& memory) {
  const std::byte* data = memory.layout.data - memory.region.begin;
  const std::size_t size = storage_in(memory).nbytes();
  std::uint64_t hash =
      reinterpret_cast<std::uintptr_t>(data) + size + generation.load(std::memory_order_relaxed);
  for (const std::size_t offset : {std::size_t{0}, size / 3, size - sizeof(hash)}) {
    std::uint64_t word = 0;
    std::memcpy(&word, data + offset, sizeof(word));
    hash =
        (std::rotl(hash * 0x9e3779b97f4a7c15, 29) ^ word) + static_cast<std::uint64_t>(memory.type);
  }
  return hash;
}

struct Bound {
  double value = kUnknown;  // On all values of a storage.
  std::uint64_t fingerprint = 0;
};

struct Table : TagTable<Bound, kSlotBits> {};

double known_bound(const Memory& memory) {
  // Memory that NumPy shares can change at any time, and is known by not being resizable.
  if (storage_in(memory).nbytes() < kMinBoundedBytes || !storage_in(memory).resizable())
    return kUnknown;
  const Bound bound = Locked<Table>()->get(memory.region.storage);
  return bound.value < kUnknown && bound.fingerprint == fingerprint(memory) ? bound.value
                                                                            : kUnknown;
}

bool is_real(const Memory& memory) {
  return memory.is_floating() && memory.layout.lanes == 1 && memory.layout.encoding->has_inf;
}

double bound_from(const Scan& scan, const Memory& memory) {
  return scan.kinds == 0 && is_real(memory) ? decode(memory.type, scan.peak) : kUnknown;
}

std::int64_t bytes_in(const Memory& memory) {
  return memory.region.end - memory.region.begin;
}

double bound_of(const Operand& operand, const Call& call, const Memory& result) {
  const auto memory = memory_of(*operand.tensor);
  if (!memory || !memory->on_cpu() || memory->impl != operand.tensor->unsafeGetTensorImpl()) {
    return kUnknown;
  }
  if (memory->impl->is_wrapped_number()) return std::abs(element_at(*memory, 0));
  if (memory->type == c10::kBool) return 1;
  if (!memory->is_floating())
    return call.op.moves && call.op.special != Special::Transfer ? 0 : kUnknown;
  if (operand.access != Access::Read) return call.overwritten_bound;
  if (const double known = known_bound(*memory); known < kUnknown) return known;
  if (4 * bytes_in(*memory) > bytes_in(result)) return kUnknown;  // Not worth reading.
  return bound_from(scan_memory(*memory), *memory);
}

// At least the largest magnitude in the result and in what the op computes on the way.
double predict(const Call& call, const Memory& result) {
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
    if (!std::isfinite(number.value)) return kUnknown;
    factor *= std::max(std::abs(number.value), 1.0);
  }
  const bool ends_in_number =
      !call.operands.empty() &&
      call.operands.back().tensor->unsafeGetTensorImpl()->is_wrapped_number();
  switch (call.op.growth) {
    case Growth::Same:
      return std::max(largest, factor);
    case Growth::Unit:
      return 1;
    case Growth::Sum:
      return (total + 1) * (call.op.stem == "lerp" ? 2 * std::max(factor, last) : factor);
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
    case Growth::Unrecorded:
      break;
  }
  return kUnknown;
}

}  // namespace

void recall_overwritten_bound(Call& call) {
  if (call.results.size() != 1 || !is_large(*call.results[0].tensor)) return;
  if (const auto memory = memory_of(*call.results[0].tensor))
    call.overwritten_bound = known_bound(*memory);
}

Kinds bound_or_scan(const Call& call, const Memory& result) {
  const bool may_predict =
      call.op.growth > Growth::Unrecorded && call.results.size() == 1 && is_real(result);
  double bound = may_predict ? kRounding * predict(call, result) : kUnknown;
  Kinds kinds = 0;
  if (!(bound * kHeadroom < largest_of(result.type))) {
    const Scan scan = scan_memory(result);
    kinds = scan.kinds;
    bound = call.op.growth == Growth::Unrecorded ? kUnknown : bound_from(scan, result);
  }
  if (!covers_storage(result)) bound = std::max(bound, call.overwritten_bound);
  const Bound entry{bound, fingerprint(result)};
  Locked<Table>()->set(result.region.storage, entry);
  return kinds;
}

void forget_bound(const void* storage) {
  Locked<Table>()->clear(storage);
}

void forget_bounds() {
  ++generation;
}

}  // namespace torchblame::detail
