// A layer sits in a plain list or dictionary, so that no optimizer has been given its weights.

#include <algorithm>

#include "anomaly/findings/describe.h"
#include "anomaly/findings/stray_weights.h"

namespace torchblame::detail {
namespace {

class UnregisteredParameter final : public Detector {
 public:
  using Detector::Detector;

  void see_pass(const Pass& pass) override { strays_.see_pass(pass); }

  void see_step(const OptimizerStep& step) override {
    strays_.see_step();
    std::vector<WeightPtr> due = unsettled(kManySteps);
    if (due.empty()) return;
    for (const WeightPtr& weight : due) weight->settle(kCode);
    std::vector<const void*> storages;
    for (const WeightPtr& weight : due) storages.push_back(weight->storage());
    std::vector<Program::Hiding> hidden = program().hidden_among(storages);
    if (!hidden.empty()) drop_optimised(due);
    std::map<const void*, WeightPtr> by_storage;
    for (const WeightPtr& weight : due) by_storage.emplace(weight->storage(), weight);
    std::erase_if(hidden, [&](const auto& each) { return !by_storage.contains(each.storage); });
    for (auto first = hidden.begin(); first != hidden.end();) {
      const auto last = std::find_if(
          first, hidden.end(), [&](const auto& each) { return each.holder != first->holder; });
      report({first, last}, *by_storage.at(first->storage), step);
      first = last;
    }
  }

  Surveying needs() const override {
    return unsettled(2).empty() ? Surveying::Off : Surveying::Weights;
  }

 private:
  static constexpr FindingCode kCode = FindingCode::UnregisteredParameter;

  std::vector<WeightPtr> unsettled(int steps) const {
    std::vector<WeightPtr> weights = strays_.stray_for(steps);
    std::erase_if(weights, [](const WeightPtr& each) { return each->is_settled(kCode); });
    return weights;
  }

  void report(std::span<const Program::Hiding> hidden, const Weight& first,
              const OptimizerStep& step) {
    FindingFacts facts{.code = kCode,
                       .steps = kManySteps,
                       .weight_count = std::ssize(hidden),
                       .holder = hidden[0].holder,
                       .holder_type = hidden[0].holder_type};
    for (const auto& each : hidden.first(std::min(hidden.size(), kMaxNamedWeights)))
      facts.weights.push_back(each.name);
    const auto birth = birth_of(first);
    Stack stack = birth ? lines_of(birth->trace) : Stack();
    // The layer may be a block of the program's own, whose constructor is not at fault.
    const auto owners = std::find_if(stack.rbegin(), stack.rend(), [&](const StackFrame& frame) {
      return is_method_of(frame, hidden[0].owner);
    });
    if (owners != stack.rend()) stack.erase(owners.base(), stack.end());
    relate_effect(inquiry.findings.emplace_back(start_finding(std::move(facts), stack)), step.call);
  }

  StrayWeights strays_;
};

}  // namespace

std::unique_ptr<Detector> unregistered_parameter_detector(Inquiry& inquiry) {
  return std::make_unique<UnregisteredParameter>(inquiry);
}

}  // namespace torchblame::detail
