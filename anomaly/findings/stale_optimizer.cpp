// An optimizer holds tensors that the model no longer uses, or never did.

#include <algorithm>

#include "anomaly/findings/describe.h"
#include "anomaly/findings/stray_weights.h"
#include "anomaly/record/freezes.h"

namespace torchblame::detail {
namespace {

bool has_twin_of_each(const std::vector<WeightPtr>& strays, const OptimizerStep& step) {
  return std::ranges::all_of(step.weights, [&](const SteppedWeight& own) {
    return std::ranges::any_of(strays, [&](const WeightPtr& stray) {
      return stray->view.sizes() == own.weight->view.sizes();
    });
  });
}

Trace freeze_behind(const OptimizerStep& step) {
  std::vector<FrozenUse> uses;
  for (const SteppedWeight& each : step.weights)
    uses.push_back({storage_of(*each.tensor), step.tick});
  const std::vector<Trace> lines = freezing_lines(uses);
  return lines.empty() ? Trace() : lines.front();
}

class StaleOptimizer final : public Detector {
 public:
  using Detector::Detector;

  void see_pass(const Pass& pass) override { strays_.see_pass(pass); }

  void see_step(const OptimizerStep& step) override {
    strays_.see_step();
    look_at_replacements(step);
    look_at_empty_step(step);
    look_at_twins(step);
    previous_step_ = step.tick;
  }

  Surveying needs() const override {
    const bool may_be_stale = !empty_steps_.empty() && !strays_.stray_for(2).empty();
    return may_be_stale || twin_steps_ > 0 || !assignments_.empty() ? Surveying::Weights
                                                                    : Surveying::Off;
  }

 private:
  static constexpr FindingCode kCode = FindingCode::StaleOptimizer;

  // The steps are counted by line, as the line may make a new weight in each.
  void look_at_replacements(const OptimizerStep& step) {
    std::map<std::uint64_t, std::pair<Trace, std::vector<WeightPtr>>> by_line;
    for (const auto& [trace, tensors] : program().replacements()) {
      if (inquiry.is_settled(kCode, trace)) continue;
      for (const at::Tensor& tensor : tensors) {
        const WeightPtr weight = step.ledger.find(tensor);
        if (!weight || weight->reached_at <= previous_step_ ||
            weight->writes->last_outside_step > previous_step_)
          continue;
        by_line[trace.hash()].first = trace;
        by_line[trace.hash()].second.push_back(weight);
      }
    }
    for (const auto& [line, found] : by_line) {
      if (++assignments_.see(line).steps == kManySteps)
        report(FindingForm::Assignment, found.first, lines_of(found.first), found.second, step);
    }
    assignments_.end_step(
        [](std::uint64_t, const Streak& each) { return each.steps == kManySteps; });
  }

  void look_at_empty_step(const OptimizerStep& step) {
    const auto is_fresh = [&](const SteppedWeight& each) { return step.is_fresh(*each.weight); };
    if (step.has_gradient) has_any_learnt_ = true;
    if (step.has_gradient || std::ranges::any_of(step.weights, is_fresh) ||
        inquiry.is_settled(kCode, step.call)) {
      empty_steps_.erase(step.optimizer);
      return;
    }
    if (++empty_steps_[step.optimizer] < kManySteps) return;
    empty_steps_.erase(step.optimizer);
    inquiry.settle(kCode, step.call);
    std::vector<WeightPtr> strays = strays_.stray_for(kManySteps);
    // An assignment that has been seen tells more.
    std::erase_if(strays, [](const WeightPtr& each) { return each->is_settled(kCode); });
    if (!strays.empty()) drop_optimised(strays);
    // Beside an optimizer that works, this one may only be waiting for its turn.
    if (strays.empty() || (has_any_learnt_ && !has_twin_of_each(strays, step))) return;

    const OptimizerRecord& optimizer = *step.optimizer;
    const Trace& built = optimizer.construction ? optimizer.construction : step.call;
    const auto is_frozen = [](const SteppedWeight& each) { return !each.tensor->requires_grad(); };
    const auto birth = birth_of(*strays.front());
    if (birth && birth->tick > optimizer.constructed_at) {
      const Stack stack = lines_of(birth->trace);
      const auto is_roots = [&](const StackFrame& frame) {
        return is_method_of(frame, birth->root);
      };
      report(FindingForm::Weights, step.call, outside(stack, is_roots), strays, step);
    } else if (!step.weights.empty() && std::ranges::all_of(step.weights, is_frozen)) {
      const Trace freeze = freeze_behind(step);
      report(freeze ? FindingForm::Frozen : FindingForm::FrozenUnseen, step.call,
             lines_of(freeze ? freeze : built), strays, step);
    } else {
      report(FindingForm::Construction, step.call, lines_of(built), strays, step);
    }
  }

  // The strays are this optimizer's if only its own passes reach them, or if the program clears
  // them.
  void look_at_twins(const OptimizerStep& step) {
    const auto other = std::exchange(previous_optimizer_, step.optimizer);
    const OptimizerRecord& own = *step.optimizer;
    if (!other || other == step.optimizer || other->size != own.size || !own.construction ||
        other->first_weight.id() != own.first_weight.id() ||
        other->constructed_at > own.constructed_at || inquiry.is_settled(kCode, own.construction))
      return;
    std::vector<WeightPtr> strays = strays_.stray_for(1);
    std::erase_if(strays,
                  [&](const WeightPtr& each) { return each->reached_at <= previous_step_; });
    twin_steps_ = strays.empty() ? 0 : twin_steps_ + 1;
    if (twin_steps_ < kManySteps) return;
    twin_steps_ = 0;
    inquiry.settle(kCode, own.construction);
    const std::vector<WeightPtr> of_both = strays_.stray_for(kManySteps * 3 / 2);
    std::erase_if(strays, [&](const WeightPtr& each) {
      return each->dropped_at == 0 && std::ranges::count(of_both, each) > 0;
    });
    drop_optimised(strays);
    if (strays.empty()) return;
    report(FindingForm::Twin, own.construction, lines_of(own.construction), strays, step);
    relate_effect(inquiry.findings.back(), other->construction);
  }

  void report(FindingForm form, const Trace& line, Frames stack,
              const std::vector<WeightPtr>& weights, const OptimizerStep& step) {
    inquiry.settle(kCode, line);
    for (const WeightPtr& weight : weights) weight->settle(kCode);
    Diagnosis& finding = inquiry.findings.emplace_back(
        start_finding({.code = kCode, .form = form, .steps = kManySteps}, stack, weights));
    if (form == FindingForm::Weights || form == FindingForm::Frozen)
      relate_effect(finding, step.optimizer->construction);
  }

  StrayWeights strays_;
  Streaks<std::uint64_t> assignments_;
  std::map<std::shared_ptr<OptimizerRecord>, int> empty_steps_;
  std::uint64_t previous_step_ = next_tick();
  bool has_any_learnt_ = false;
  std::shared_ptr<OptimizerRecord> previous_optimizer_;
  int twin_steps_ = 0;
};

}  // namespace

std::unique_ptr<Detector> stale_optimizer_detector(Inquiry& inquiry) {
  return std::make_unique<StaleOptimizer>(inquiry);
}

}  // namespace torchblame::detail
