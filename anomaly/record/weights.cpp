#include "anomaly/record/weights.h"

#include "anomaly/base/progress.h"

namespace torchblame::detail {

WeightPtr WeightLedger::find(const at::Tensor& leaf) const {
  const auto memory = memory_of(leaf);
  if (!memory) return nullptr;
  const auto found = weights_.find(Place{memory->region.id(), memory->region.begin});
  return found == weights_.end() ? nullptr : found->second;
}

WeightPtr WeightLedger::obtain(const at::Tensor& leaf) {
  const auto memory = memory_of(leaf);
  return memory ? obtain(WeakView(*memory)) : nullptr;
}

WeightPtr WeightLedger::obtain(WeakView leaf) {
  constexpr std::size_t kSpare = 1024;
  if (!leaf.storage()) return nullptr;
  if (weights_.size() > (2 * size_at_pruning_) + kSpare) prune();
  const Place place{leaf.storage().id(), leaf.region().begin};
  if (const auto known = weights_.find(place); known != weights_.end()) return known->second;
  auto weight = make_record<Weight>(std::move(leaf));
  weight->seen_at = next_tick();
  weight->writes = writes_to(weight->view.storage());
  return weights_[place] = weight;
}

std::shared_ptr<const Writes> WeightLedger::writes_to(const WeakStorage& storage) {
  std::shared_ptr<Writes>& writes = writes_.obtain(storage);
  if (!writes) writes = make_record<Writes>(Writes{storage});
  return writes;
}

void WeightLedger::follow(Weight& weight, const at::Tensor& gradient) {
  const WeakStorage storage = weak_storage_of(gradient);
  weight.gradient = storage ? writes_to(storage) : nullptr;
}

void WeightLedger::note_writes(const Call& call) {
  for (const Operand& operand : call.operands) {
    if (operand.access == Access::Read) continue;
    const auto* found = writes_.find(id_of(storage_of(*operand.tensor)));
    if (found == nullptr) continue;
    Writes& writes = **found;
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

void WeightLedger::prune() {
  std::erase_if(weights_, [](const auto& each) { return !is_alive(each.second->view.storage()); });
  writes_.prune();
  size_at_pruning_ = weights_.size();
}

}  // namespace torchblame::detail
