// The module inside a `DistributedDataParallel` is called directly, so no gradient is averaged.

#include <algorithm>

#include "anomaly/base/frontend.h"
#include "anomaly/findings/describe.h"
#include "anomaly/nonfinite/collectives.h"

namespace torchblame::detail {
namespace {

class DdpBypassed final : public Detector {
 public:
  using Detector::Detector;

  void see_pass(const Pass& pass) override {
    for (const Value* user :
         needs() == Surveying::Ops ? pass.differentiated : std::vector<Value*>()) {
      for (const Value* input : user->inputs) {
        if (input->weight && user->trace) uses_[input->weight].push_back(user->trace);
      }
    }
  }

  void see_step(const OptimizerStep& step) override {
    if (!is_a_rank_) return;
    std::vector<WeightPtr> weights;
    std::int64_t values = 0;
    for (const SteppedWeight& each : step.weights) {
      if (!each.has_gradient || !step.is_fresh(*each.weight) || each.tensor->grad().is_sparse())
        continue;
      weights.push_back(each.weight);
      values += each.weight->view.numel();
    }
    // A program may average the gradients, or the weights, by hand.
    const std::int64_t exchanged = values_exchanged();
    Count& count = counts_.try_emplace(step.optimizer, Count{exchanged}).first->second;
    const bool is_apart = exchanged - std::exchange(count.exchanged, exchanged) < values &&
                          !inquiry.is_settled(FindingCode::DdpBypassed, step.call);
    count.steps = is_apart ? count.steps + 1 : 0;
    if (count.steps < kManySteps) return;
    count.steps = 0;
    inquiry.settle(FindingCode::DdpBypassed, step.call);
    examine(weights, step);
  }

  Surveying needs() const override {
    int most = 0;
    for (const auto& [optimizer, count] : counts_) most = std::max(most, count.steps);
    if (most < 2) return Surveying::Off;
    return most == kManySteps - 1 ? Surveying::Ops : Surveying::Weights;
  }

 private:
  struct Count {
    std::int64_t exchanged;
    int steps = 0;
  };

  void examine(const std::vector<WeightPtr>& weights, const OptimizerStep& step) {
    const auto used =
        std::ranges::find_if(weights, [&](const auto& each) { return uses_.contains(each); });
    if (used == weights.end()) return;
    Stack stack;
    for (const Trace& use : uses_.at(*used)) {
      stack = lines_of(use);
      // Under `no_sync` the wrapper is called, and is meant to average nothing.
      if (stack.size() + 1 >= kMaxFrames || std::ranges::any_of(stack, [](const StackFrame& frame) {
            return frame.function.starts_with("DistributedDataParallel.");
          }))
        return;
    }
    const auto wrapper = program().wrapper_of((*used)->storage());
    if (!wrapper || wrapper->ranks < 2) return;
    const auto is_inside = [&](const StackFrame& frame) {
      return frame.role == Role::ModuleCall || is_method_of(frame, wrapper->wrapped);
    };
    relate_effect(
        inquiry.findings.emplace_back(start_finding(
            {.code = FindingCode::DdpBypassed, .steps = kManySteps, .ranks = wrapper->ranks},
            outside(stack, is_inside), weights)),
        step.call);
  }

  bool is_a_rank_ = frontend().rank().has_value();
  std::map<std::shared_ptr<OptimizerRecord>, Count> counts_;
  std::map<WeightPtr, std::vector<Trace>> uses_;
};

}  // namespace

std::unique_ptr<Detector> ddp_bypassed_detector(Inquiry& inquiry) {
  return std::make_unique<DdpBypassed>(inquiry);
}

}  // namespace torchblame::detail
