// `zero_grad` runs between `backward` and the step.

#include <algorithm>

#include "anomaly/findings/describe.h"

namespace torchblame::detail {
namespace {

Trace clearing_of(const Weight& weight) {
  if (weight.dropped_at > weight.reached_at) return weight.dropped_by;
  const bool is_zeroed = weight.gradient && weight.gradient->last_fill > weight.reached_at;
  return is_zeroed ? weight.gradient->filled_by : Trace();
}

bool is_zero_grad(const StackFrame& frame) {
  return frame.function.ends_with("zero_grad");
}

class ClearedEarly final : public Detector {
 public:
  using Detector::Detector;

  void see_step(const OptimizerStep& step) override {
    std::vector<WeightPtr> lost;
    for (const SteppedWeight& each : step.weights) {
      if (!step.has_gradient && step.is_fresh(*each.weight)) lost.push_back(each.weight);
    }
    const Trace clearing = lost.empty() ? Trace() : clearing_of(*lost.front());
    if (step.has_gradient) note_use(step);
    if (!clearing || was_left_over(lost.front()->reached_at, clearing) ||
        inquiry.is_settled(FindingCode::ClearedEarly, clearing)) {
      steps_.erase(step.optimizer);
      return;
    }
    Clearing& streak = steps_[step.optimizer];
    streak = {{streak.steps + 1}, lost.front()->reached_at, clearing};
    if (streak.steps < kManySteps) return;
    steps_.erase(step.optimizer);
    inquiry.settle(FindingCode::ClearedEarly, clearing);
    // To set a gradient to None by hand is a way of freezing its weight.
    const Stack stack = lines_of(clearing);
    if (std::ranges::none_of(stack, is_zero_grad)) return;
    relate_effect(inquiry.findings.emplace_back(
                      start_finding({.code = FindingCode::ClearedEarly, .steps = kManySteps},
                                    outside(stack, is_zero_grad), lost)),
                  step.call);
  }

  Surveying needs() const override { return steps_.empty() ? Surveying::Off : Surveying::Weights; }

 private:
  struct Clearing : Streak {
    std::uint64_t pass = 0;  // The latest gradients were left at this tick.
    Trace clearing;
  };

  void note_use(const OptimizerStep& step) {
    const auto used = std::ranges::find_if(step.weights, &SteppedWeight::has_gradient);
    latest_used_ = used == step.weights.end() ? nullptr : used->weight;
    used_pass_ = latest_used_ ? latest_used_->reached_at : 0;
    std::erase_if(steps_, [&](const auto& each) {
      return was_left_over(each.second.pass, each.second.clearing);
    });
  }

  // A generator's pass leaves gradients on the critic too, whose own `zero_grad` is right to drop.
  bool was_left_over(std::uint64_t pass, const Trace& clearing) const {
    return latest_used_ && used_pass_ == pass && clearing_of(*latest_used_) != clearing;
  }

  WeightPtr latest_used_;
  std::uint64_t used_pass_ = 0;
  Streaks<std::shared_ptr<OptimizerRecord>, Clearing> steps_;
};

}  // namespace

std::unique_ptr<Detector> cleared_early_detector(Inquiry& inquiry) {
  return std::make_unique<ClearedEarly>(inquiry);
}

}  // namespace torchblame::detail
