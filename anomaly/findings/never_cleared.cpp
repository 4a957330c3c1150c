// Nothing clears the gradients, so each step uses the sum of all that came before.

#include <algorithm>

#include "anomaly/findings/describe.h"

namespace torchblame::detail {
namespace {

// A write that no op makes, or one outside the scope, shows only in the values.
bool is_known_to_be_zero(const at::Tensor& gradient) {
  const auto memory = memory_of(gradient);
  return memory && memory->on_cpu() && memory->is_floating() && scan_memory(*memory).peak == 0;
}

class NeverCleared final : public Detector {
 public:
  using Detector::Detector;

  void see_leaves(std::span<const at::Tensor> leaves, const WeightLedger& ledger) override {
    if (used_.empty()) return;
    for (const at::Tensor& leaf : leaves) {
      const auto found = used_.find(ledger.find(leaf));
      if (found == used_.end()) continue;
      Used& used = found->second;
      // Once a pass has added to it, a write such as clipping no longer counts as clearing.
      const bool is_intact =
          used.is_carried ||
          (used.writes->last_replacement < used.since && used.is_held_by(leaf) &&
           leaf.grad()._version() <= used.version + used.writes->additions - used.additions);
      used.is_carried = is_intact && used.is_held_by(leaf) && !is_known_to_be_zero(leaf.grad());
      if (!used.is_carried) used_.erase(found);
    }
  }

  void see_step(const OptimizerStep& step) override {
    std::vector<WeightPtr> summed;
    for (const SteppedWeight& each : step.weights) {
      const auto before = used_.extract(each.weight);
      const auto& writes = each.weight->gradient;
      if (!each.has_gradient || !writes || each.tensor->grad().is_inference() ||
          each.weight->is_settled(FindingCode::NeverCleared))
        continue;
      // An optimizer that accumulates may have left the gradient unused.
      const bool is_carried = before && before.mapped().is_carried &&
                              before.mapped().is_held_by(*each.tensor) &&
                              each.weight->writes->last > before.mapped().since;
      const int steps = is_carried ? before.mapped().steps + 1 : 0;
      used_.emplace(
          each.weight,
          Used{{steps}, writes, each.tensor->grad()._version(), writes->additions, step.tick});
      if (steps == kFewSteps) summed.push_back(each.weight);
    }
    for (const WeightPtr& weight : summed) weight->settle(FindingCode::NeverCleared);
    used_.end_step([](const WeightPtr&, const Used& used) { return used.steps == kFewSteps; });
    if (summed.empty()) return;
    const FindingForm form = step.is_after_closure ? FindingForm::Closure : FindingForm::Usual;
    inquiry.findings.push_back(
        start_finding({.code = FindingCode::NeverCleared, .form = form, .steps = kFewSteps},
                      step.call.resolve(), summed));
  }

  Surveying needs() const override {
    const auto has_streak = [](const auto& each) { return each.second.steps > 0; };
    return std::ranges::any_of(used_, has_streak) ? Surveying::Weights : Surveying::Off;
  }

 private:
  // A gradient, as a step has used it.
  struct Used : Streak {
    bool is_held_by(const at::Tensor& leaf) const {
      return leaf.grad().defined() && writes->storage.refers_to(storage_of(leaf.grad())) &&
             writes->last_fill < since;
    }

    std::shared_ptr<const Writes> writes;
    std::int64_t version;
    std::int64_t additions;
    std::uint64_t since;
    bool is_carried = false;
  };

  Streaks<WeightPtr, Used> used_;
};

}  // namespace

std::unique_ptr<Detector> never_cleared_detector(Inquiry& inquiry) {
  return std::make_unique<NeverCleared>(inquiry);
}

}  // namespace torchblame::detail
