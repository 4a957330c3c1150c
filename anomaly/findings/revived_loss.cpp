// A loss that had lost its graph is given `requires_grad`, so that `backward` no longer complains.

#include <algorithm>

#include "anomaly/findings/describe.h"
#include "anomaly/findings/loss_sum.h"
#include "anomaly/findings/lost_graphs.h"

namespace torchblame::detail {
namespace {

bool is_revived(const Value& value, const Graph& graph) {
  return value.source == Source::Leaf && !value.inputs.empty() && value.weight &&
         !value.weight->is_optimised && graph.is_of_this_pass(*value.inputs[0]);
}

// The leaves of a graph that has no others than revived ones.
std::vector<Value*> only_revived_leaves(Value* root, const Graph& graph) {
  std::vector<Value*> leaves;
  bool has_others = false;
  each_behind({&root, 1}, [&](Value& value) {
    if (!value.has_graph || has_others) return false;
    if (value.source != Source::Leaf && value.source != Source::Function) return true;
    has_others = !is_revived(value, graph);
    leaves.push_back(&value);
    return false;
  });
  return has_others ? std::vector<Value*>() : leaves;
}

class RevivedLoss final : public Detector {
 public:
  using Detector::Detector;

  void see_pass(const Pass& pass) override {
    // A later pass may carry the gradient of the new leaf on to the weights.
    for (auto& [line, streak] : streaks_) {
      const bool has_reached =
          std::ranges::find_first_of(streak.weights, pass.reached) != streak.weights.end();
      if (streak.call != pass.call && (streak.is_term || has_reached)) streak.is_seen = false;
      streak.has_counted = false;
    }
    if (std::ranges::none_of(pass.differentiated,
                             [&](const Value* each) { return is_revived(*each, pass.graph); }))
      return;
    for (Value* loss : pass.losses) {
      if (examine(loss, pass, false)) continue;
      for (Value* term : LossSum(*loss).terms) examine(term, pass, true);
    }
  }

  void see_step(const OptimizerStep& step) override {
    for (auto& [line, streak] : streaks_) {
      const bool is_concerned = streak.weights.empty() || step.holds_any(streak.weights);
      if (!is_concerned) continue;
      const bool is_passed_on =
          streak.is_term
              ? streak.leaf->gradient && step.graph.has_read(streak.leaf->gradient->storage.id())
              : step.has_gradient;
      // Several optimizers may step after one pass.
      if (std::exchange(streak.has_counted, true) && !is_passed_on) continue;
      const bool holds = std::exchange(streak.is_seen, false) && !is_passed_on;
      streak.absence = 0;
      streak.steps = holds ? streak.steps + 1 : 0;
      if (streak.steps == kFewSteps) report(streak, step);
    }
    streaks_.end_step([](std::uint64_t, const RevivalStreak& each) {
      return each.has_counted && each.steps % kFewSteps == 0;
    });
  }

  Surveying needs() const override { return streaks_.empty() ? Surveying::Off : Surveying::Ops; }

 private:
  struct RevivalStreak : Streak {
    Value blamed;  // This is a copy without inputs, as the graph may be cleared before the step.
    WeightPtr leaf;
    std::vector<WeightPtr> weights;
    Trace call;
    bool is_term = false;
    bool is_seen = false;
    bool has_counted = false;
  };

  bool examine(Value* root, const Pass& pass, bool is_term) {
    const std::vector<Value*> leaves = only_revived_leaves(root, pass.graph);
    if (leaves.empty()) return false;
    const Value& leaf = *leaves.front();
    const Value* blamed = nullptr;
    std::vector<WeightPtr> weights;
    for (const FoundCut& found : cuts_behind(*leaf.inputs[0], pass.graph, &inquiry)) {
      weights = weights_behind(*found.cut);
      if (weights.empty()) continue;
      blamed = found.cut;
      break;
    }
    // Without a cut, only a loss that is itself a new leaf is known to be a mistake.
    if (blamed == nullptr && !is_term && leaf.numel == 1) blamed = leaf.inputs[0];
    if (blamed == nullptr || inquiry.is_settled(FindingCode::RevivedLoss, blamed->trace))
      return true;
    RevivalStreak& streak = streaks_[blamed->trace.hash()];
    streak = {{streak.steps}, *blamed, leaf.weight, std::move(weights), pass.call, is_term, true};
    streak.blamed.inputs.clear();
    return true;
  }

  void report(RevivalStreak& streak, const OptimizerStep& step) {
    inquiry.settle(FindingCode::RevivedLoss, streak.blamed.trace);
    const bool has_cut = !streak.weights.empty();
    if (!has_cut)
      std::ranges::transform(step.weights, std::back_inserter(streak.weights),
                             &SteppedWeight::weight);
    Diagnosis& finding = inquiry.findings.emplace_back(start_finding(
        {.code = FindingCode::RevivedLoss,
         .form = has_cut ? form_of_cut(streak.blamed, FindingForm::Usual) : FindingForm::Usual,
         .is_term = streak.is_term,
         .steps = kFewSteps},
        streak.blamed.trace.resolve(), streak.weights));
    excuse_starving(streak.weights);
    if (has_cut) add_cut(finding, streak.blamed);
    finding.relate(Relation::BackwardCall, place_of(streak.call.resolve()));
  }

  Streaks<std::uint64_t, RevivalStreak> streaks_;
};

}  // namespace

std::unique_ptr<Detector> revived_loss_detector(Inquiry& inquiry) {
  return std::make_unique<RevivedLoss>(inquiry);
}

}  // namespace torchblame::detail
