// A term of the loss has lost its graph, and is added as a constant.

#include <algorithm>
#include <cmath>
#include <utility>

#include "anomaly/findings/added_numbers.h"
#include "anomaly/findings/describe.h"
#include "anomaly/findings/loss_sum.h"
#include "anomaly/findings/lost_graphs.h"

namespace torchblame::detail {
namespace {

Value* graph_before(const Value& cut) {
  return *std::ranges::find_if(cut.inputs, &Value::has_graph);
}

// What also goes into the loss as a target, a factor or a shift. A constant that is made from that,
// such as the entropy of soft labels, only moves the loss to where it reads well.
class UsedAsConstants {
 public:
  UsedAsConstants(const Pass& pass, const LossSum& sum) {
    std::unordered_set<const Value*> terms;
    for (const LossSum::Term& term : sum.constants) terms.insert(term.value);
    std::vector<Value*> constants;
    for (const Value* user : pass.differentiated) {
      std::ranges::copy_if(user->inputs, std::back_inserter(constants), [&](const Value* input) {
        return !input->has_graph && !(sum.members.contains(user) && terms.contains(input));
      });
    }
    each_behind(constants, [&](const Value& value) {
      if (value.cut) graphs_.insert(graph_before(value));
      if (value.source == Source::Number && !std::isnan(value.number))
        numbers_.insert(std::abs(value.number));
      return !value.has_graph;
    });
  }

  bool has(const FoundCut& found) const {
    const double number = found.exit == nullptr ? 0 : std::abs(found.exit->number);
    return graphs_.contains(graph_before(*found.cut)) || (number > 0 && numbers_.contains(number));
  }

 private:
  std::unordered_set<const Value*> graphs_;
  std::set<double> numbers_;
};

// `s - s.detach()` has the gradient of `s` and the value 0, so that the loss can read as any cost.
bool cancels_live_term(const Value& cut, const LossSum& sum) {
  return cut.cut != CutKind::Gradient &&
         std::ranges::any_of(LossSum(*graph_before(cut)).members,
                             [&](const Value* part) { return sum.members.contains(part); });
}

// The loss less the same loss of a reference, which was computed without gradients on purpose.
bool is_baseline(const LossSum::Term& term, const Value& cut) {
  return cut.cut == CutKind::NoGrad && term.sum->is(Math::Subtract) &&
         term.sum->inputs[1] == term.value && term.sum->inputs[0]->op == term.value->op;
}

// A loss that has no sample to work on in some step is often replaced by a count, or by 0.
bool is_placeholder(const Value& term, const Value& cut) {
  return term.number == 0 || (cut.cut == CutKind::NoGrad && encoding_of(term.form.type) == nullptr);
}

class DeadLossTerm final : public Detector {
 public:
  using Detector::Detector;

  void see_pass(const Pass& pass) override {
    for (auto& [line, streak] : streaks_) {
      // A term may be added for the log alone, and have a backward pass of its own.
      const Value* term = pass.graph.find(streak.term);
      if (term != nullptr && term->differentiated_in != 0) streak = {};
      if (streak.absence > 0) streak.seen.reset();
    }
    for (Value* loss : pass.losses) examine(pass, LossSum(*loss));
  }

  // A critic's score of real data is a constant to the generator, whose step is not the critic's.
  void see_step(const OptimizerStep& step) override {
    for (auto& [line, streak] : streaks_) {
      if (!streak.seen || !step.holds_any(streak.seen->weights)) continue;
      if (++streak.steps == kFewSteps) report(streak);
      streak.absence = 0;
      streak.seen.reset();
    }
    streaks_.end_step([](std::uint64_t, const DeadTermStreak& streak) {
      return streak.steps == kFewSteps || (streak.steps == 0 && !streak.seen);
    });
  }

  Surveying needs() const override {
    const auto has_counted = [](const auto& each) { return each.second.steps > 0; };
    return std::ranges::any_of(streaks_, has_counted) ? Surveying::Ops : Surveying::Off;
  }

 private:
  struct SeenCut {
    Value cut;  // This is a copy without inputs, as the graph may be cleared before the step.
    FindingForm exit;
    Trace sum;
    std::vector<WeightPtr> weights;
  };
  struct DeadTermStreak : Streak {
    std::uint64_t term = 0;  // This value had the term's graph, if it was cut as a whole.
    std::optional<SeenCut> seen;
  };
  struct Addition {
    std::uint64_t latest = 0;  // This value was its result.
    AddedNumber number;
  };

  std::vector<FoundCut> cuts_of(const LossSum::Term& term, Addition& addition, const Graph& graph) {
    std::vector<FoundCut> cuts;
    const bool is_number = term.value->source == Source::Number;
    for (Value* start : is_number
                            ? addition.number.see(term.value->number, *term.sum, graph, inquiry)
                            : std::vector{term.value})
      std::ranges::copy(cuts_behind(*start, graph, &inquiry), std::back_inserter(cuts));
    // A running mean over earlier steps is not meant to train them again.
    const std::uint64_t previous = std::exchange(addition.latest, term.sum->id);
    std::erase_if(cuts, [&](const FoundCut& each) {
      return (each.cut->id < previous && previous != term.sum->id) ||
             graph.was_differentiated_before(*graph_before(*each.cut));
    });
    return cuts;
  }

  void examine(const Pass& pass, const LossSum& sum) {
    std::vector<std::pair<LossSum::Term, std::vector<FoundCut>>> dead;
    std::map<std::uint64_t, int> terms_of_line;
    for (const LossSum::Term& term : sum.constants) {
      const std::uint64_t line = term.sum->trace.hash();
      std::vector<FoundCut> cuts =
          cuts_of(term, additions_[{line, terms_of_line[line]++}], pass.graph);
      if (!cuts.empty()) dead.emplace_back(term, std::move(cuts));
    }
    for (const auto& [term, cuts] : dead) {
      if (std::ranges::any_of(cuts,
                              [&](const auto& each) { return cancels_live_term(*each.cut, sum); }))
        return;
    }
    if (dead.empty()) return;
    const UsedAsConstants used(pass, sum);
    for (const auto& [term, cuts] : dead) {
      if (std::ranges::none_of(cuts, [&](const FoundCut& each) { return used.has(each); }) &&
          !is_baseline(term, *cuts[0].cut) && !is_placeholder(*term.value, *cuts[0].cut))
        note_cuts(cuts, *term.sum);
    }
  }

  void note_cuts(const std::vector<FoundCut>& cuts, const Value& adder) {
    const FoundCut* blamed = nullptr;
    std::vector<WeightPtr> weights;
    for (const FoundCut& each : cuts) {
      std::ranges::move(weights_behind(*each.cut), std::back_inserter(weights));
      if (blamed == nullptr && !weights.empty()) blamed = &each;
    }
    if (blamed == nullptr || inquiry.is_settled(FindingCode::DeadLossTerm, blamed->cut->trace))
      return;
    const Value& graph = *graph_before(*blamed->cut);
    const bool is_whole_term = graph.numel == 1 && blamed->cut->cut != CutKind::Gradient;
    if (is_whole_term && graph.differentiated_in != 0) return;
    sort_weights(weights);
    DeadTermStreak& streak = streaks_.see(blamed->cut->trace.hash());
    streak.term = is_whole_term ? graph.id : 0;
    streak.seen = {*blamed->cut, blamed->way(), adder.trace, std::move(weights)};
    streak.seen->cut.inputs.clear();
  }

  void report(const DeadTermStreak& streak) {
    const auto& [cut, exit, sum, weights] = streak.seen.value();
    inquiry.settle(FindingCode::DeadLossTerm, cut.trace);
    Diagnosis& finding = inquiry.findings.emplace_back(start_finding(
        {.code = FindingCode::DeadLossTerm, .form = form_of_cut(cut, exit), .steps = kFewSteps},
        cut.trace.resolve(), weights));
    add_cut(finding, cut);
    excuse_starving(weights);
    relate_effect(finding, sum);
  }

  Streaks<std::uint64_t, DeadTermStreak> streaks_;
  std::map<std::pair<std::uint64_t, int>, Addition> additions_;
};

}  // namespace

std::unique_ptr<Detector> dead_loss_term_detector(Inquiry& inquiry) {
  return std::make_unique<DeadLossTerm>(inquiry);
}

}  // namespace torchblame::detail
