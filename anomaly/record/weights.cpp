#include "anomaly/record/weights.h"

#include "anomaly/base/progress.h"

namespace torchblame::detail {

WeightPtr WeightLedger::find(const at::Tensor& leaf) const {
  const auto memory = memory_of(leaf);
  const InStorage* entry = memory ? storages_.find(memory->region.id()) : nullptr;
  if (entry == nullptr) return nullptr;
  const auto found = entry->weights.find(memory->region.begin);
  return found == entry->weights.end() ? nullptr : found->second;
}

WeightPtr WeightLedger::obtain(const at::Tensor& leaf) {
  const auto memory = memory_of(leaf);
  return memory ? obtain(WeakView(*memory)) : nullptr;
}

WeightPtr WeightLedger::obtain(WeakView leaf) {
  if (!leaf.storage()) return nullptr;
  InStorage& entry = entry_of(leaf.storage());
  const std::int64_t offset = leaf.region().begin;
  if (const auto known = entry.weights.find(offset); known != entry.weights.end())
    return known->second;
  auto weight = make_record<Weight>(std::move(leaf));
  weight->seen_at = next_tick();
  weight->writes = entry.writes;
  return entry.weights[offset] = weight;
}

WeightLedger::InStorage& WeightLedger::entry_of(const WeakStorage& storage) {
  InStorage& entry = storages_.obtain(storage);
  if (!entry.writes) entry.writes = make_record<Writes>(Writes{storage});
  return entry;
}

void WeightLedger::follow(Weight& weight, const at::Tensor& gradient) {
  const WeakStorage storage = weak_storage_of(gradient);
  weight.gradient = storage ? entry_of(storage).writes : nullptr;
}

void WeightLedger::note_writes(const Call& call) {
  for (const Operand& operand : call.operands) {
    if (operand.access == Access::Read) continue;
    const InStorage* found = storages_.find(id_of(storage_of(*operand.tensor)));
    if (found == nullptr) continue;
    Writes& writes = *found->writes;
    writes.last = next_tick();
    if (!is_in_step) writes.last_outside_step = writes.last;
    if (is_in_step && (call.op.is(Math::Add) || call.op.is(Math::FusedStep))) {
      ++writes.additions;
    } else {
      writes.last_replacement = writes.last;
    }
    if (call.op.is(Math::Zero) || (call.op.is(Math::Fill) && call.number("value") == 0.0)) {
      writes.last_fill = writes.last;
      writes.filled_by = Trace::capture();
      writes.holds_zeros = true;
    } else if (!call.op.is(Math::Multiply) && !call.op.is(Math::Divide) &&
               !call.op.is(Math::Clamp)) {
      writes.holds_zeros = false;
    }
  }
}

void WeightLedger::note_dropped_gradient(const at::Tensor& leaf) {
  if (const WeightPtr weight = find(leaf)) {
    weight->dropped_at = next_tick();
    weight->dropped_by = Trace::capture();
  }
}

}  // namespace torchblame::detail
