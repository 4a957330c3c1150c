#include "anomaly/survey/weights.h"

#include "anomaly/base/progress.h"
#include "exceptions/text.h"

namespace torchblame::detail {

WeightPtr WeightLedger::find(const at::Tensor& leaf) const {
  const auto memory = memory_of(leaf);
  if (!memory) return nullptr;
  const auto found = weights_.find(Place{memory->region.id(), memory->region.begin});
  return found == weights_.end() ? nullptr : found->second;
}

WeightPtr WeightLedger::obtain(const at::Tensor& leaf) {
  constexpr std::size_t kSpare = 1024;
  const auto memory = memory_of(leaf);
  if (!memory) return nullptr;
  if (writes_.size() > (2 * size_at_pruning_) + kSpare) prune();
  if (WeightPtr known = find(leaf)) return known;
  auto weight = make_record<Weight>(*memory);
  weight->seen_at = next_tick();
  weight->writes = writes_to(weight->view.storage());
  weights_.emplace(Place{weight->view.storage().id(), memory->region.begin}, weight);
  return weight;
}

std::shared_ptr<const Writes> WeightLedger::writes_to(const WeakStorage& storage) {
  std::shared_ptr<Writes>& writes = writes_[storage.id()];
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
    const auto found = writes_.find(id_of(storage_of(*operand.tensor)));
    if (found == writes_.end()) continue;
    Writes& writes = *found->second;
    writes.last = next_tick();
    if (!is_in_step) writes.last_outside_step = writes.last;
    if (is_in_step && (call.op.stem == "add" || call.op.stem.starts_with("fused_"))) {
      ++writes.additions;
    } else {
      writes.last_replacement = writes.last;
    }
    if (call.op.stem == "zero" || (call.op.stem == "fill" && call.number("value") == 0.0)) {
      writes.last_fill = writes.last;
      writes.filled_by = Trace::capture();
      writes.holds_zeros = true;
    } else if (!is_one_of(call.op.stem, {"mul", "div", "clamp", "clamp_min", "clamp_max"})) {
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
  std::erase_if(writes_, [](const auto& each) { return !is_alive(each.second->storage); });
  size_at_pruning_ = writes_.size();
}

}  // namespace torchblame::detail
