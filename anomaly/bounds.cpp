#include "anomaly/bounds.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <limits>

#include "anomaly/tag_table.h"
#include "exceptions/shared_state.h"

namespace torchblame::detail {
namespace {

constexpr double kUnknown = std::numeric_limits<double>::infinity();
constexpr double kRounding = 1.02;
constexpr double kHeadroom = 16;
constexpr double kSmallestDivisor = 1e-4;  // A smaller one may round to 0 in float16.
constexpr int kSlotBits = 12;

std::atomic<std::uint32_t> generation{1};

const c10::StorageImpl& storage_in(const Memory& memory) {
  return *static_cast<const c10::StorageImpl*>(memory.region.storage);
}

// Holds a bound on all values of a storage. It forgets on collision.
class Table {
 public:
  double get(const Memory& memory) {
    const Slot& slot = slot_of(memory.region.storage);
    const c10::StorageImpl& storage = storage_in(memory);
    // Memory that NumPy shares can change at any time, and is known by not being resizable.
    const bool holds = slot.storage == &storage && slot.generation == generation &&
                       slot.type == memory.type && slot.bytes == storage.nbytes() &&
                       storage.resizable();
    return holds ? slot.bound : kUnknown;
  }

  void note(const Memory& memory, double bound) {
    const c10::StorageImpl& storage = storage_in(memory);
    if (!covers_storage(memory)) bound = std::max(bound, get(memory));
    Slot& slot = slot_of(&storage);
    if (slot.storage != &storage) {
      kStorageTraits.hold(&storage);
      if (slot.storage != nullptr) kStorageTraits.release(slot.storage);
    }
    slot = {&storage, bound, storage.nbytes(), generation, memory.type};
  }

  void forget(const void* storage) {
    if (Slot& slot = slot_of(storage); slot.storage == storage) slot.bound = kUnknown;
  }

 private:
  struct Slot {
    const void* storage = nullptr;
    double bound = kUnknown;
    std::size_t bytes = 0;
    std::uint32_t generation = 0;
    c10::ScalarType type = c10::kFloat;
  };

  Slot& slot_of(const void* storage) { return slots_[hash_address<kSlotBits>(storage)]; }

  std::array<Slot, std::size_t{1} << kSlotBits> slots_;
};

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
  if (!memory->is_floating()) return call.op.moves && call.op.special != Special::Transfer ? 0 : kUnknown;
  if (storage_in(*memory).nbytes() >= kMinBoundedBytes) {
    if (const double known = Locked<Table>()->get(*memory); known < kUnknown) return known;
  }
  // What it held is gone if it was written in place. Otherwise a small one is worth reading.
  if (operand.access != Access::Read || 4 * bytes_in(*memory) > bytes_in(result)) return kUnknown;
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
  const bool ends_in_number = !call.operands.empty() && call.operands.back().tensor->unsafeGetTensorImpl()->is_wrapped_number();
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
      const bool is_whole = call.operands.size() == 1 && call.number("exponent") == factor && factor == std::trunc(factor);
      return is_whole ? std::pow(product, factor) : kUnknown;
    }
    case Growth::Quotient: {
      const double divisor = ends_in_number ? last : std::abs(call.number("other").value_or(0));
      return divisor > kSmallestDivisor ? std::max(largest, 1.0) / std::min(divisor, 1.0) : kUnknown;
    }
    case Growth::Unknown:
    case Growth::Unrecorded:
      break;
  }
  return kUnknown;
}

}  // namespace

Kinds bound_or_scan(const Call& call, const Memory& result) {
  const bool may_predict = call.op.growth > Growth::Unrecorded && is_real(result);
  double bound = may_predict ? kRounding * predict(call, result) : kUnknown;
  Kinds kinds = 0;
  if (!(bound * kHeadroom < largest_of(result.type))) {
    const Scan scan = scan_memory(result);
    kinds = scan.kinds;
    bound = call.op.growth == Growth::Unrecorded ? kUnknown : bound_from(scan, result);
  }
  Locked<Table>()->note(result, bound);
  return kinds;
}

void forget_bound(const void* storage) {
  Locked<Table>()->forget(storage);
}

void forget_bounds() {
  ++generation;
}

}  // namespace torchblame::detail
