// A term of the loss has lost its graph, and is added as a constant.

#include <algorithm>
#include <cmath>

#include "anomaly/findings/describe.h"
#include "anomaly/findings/loss_sum.h"
#include "anomaly/findings/lost_graphs.h"

namespace torchblame::detail {
namespace {

Value* graph_before(const Value& cut) {
  return *std::ranges::find_if(cut.inputs, &Value::has_graph);
}

// The graphs whose values also go into the loss as a target or a factor. A constant that is made
// from those, such as the entropy of soft labels, only shifts the loss to where it reads well.
std::unordered_set<const Value*> graphs_used_as_constants(const Pass& pass, const LossSum& sum) {
  std::unordered_set<const Value*> terms;
  for (const LossSum::Term& term : sum.constants) terms.insert(term.value);
  std::vector<Value*> constants;
  for (const Value* user : pass.graph) {
    std::ranges::copy_if(user->inputs, std::back_inserter(constants), [&](const Value* input) {
      return !input->has_graph && !(sum.members.contains(user) && terms.contains(input));
    });
  }
  std::unordered_set<const Value*> used;
  each_behind(constants, [&](const Value& value) {
    if (value.cut) used.insert(graph_before(value));
    return !value.has_graph;
  });
  return used;
}

// `s - s.detach()` has the gradient of `s` and the value 0, so that the loss can read as any cost.
bool cancels_live_term(const Value& cut, const LossSum& sum) {
  return std::ranges::any_of(LossSum(*graph_before(cut)).members,
                             [&](const Value* part) { return sum.members.contains(part); });
}

class DeadLossTerm final : public Detector {
 public:
  using Detector::Detector;

  void see_pass(const Pass& pass) override {
    // A term may be added for the log alone, and have a backward pass of its own.
    for (auto& [line, suspect] : suspects_) {
      const Value* term = survey_records().tape.find(suspect.term);
      if (term != nullptr && term->differentiated_in != 0) suspect = {};
    }
    for (Value* loss : pass.losses) examine(pass, LossSum(*loss));
  }

  void see_step(const OptimizerStep& /*step*/) override {
    for (auto& [line, suspect] : suspects_) {
      suspect.absence = suspect.seen ? 0 : suspect.absence + 1;
      if (suspect.seen && ++suspect.steps == kFewSteps) report(suspect);
      suspect.seen.reset();
    }
    std::erase_if(suspects_, [](const auto& each) {
      return each.second.steps % kFewSteps == 0 || each.second.absence > 2 * kFewSteps;
    });
  }

  Surveying needs() const override { return suspects_.empty() ? Surveying::Off : Surveying::Ops; }

 private:
  struct Sighting {
    Value cut;  // It is a copy without inputs, as the tape may be cleared before the step.
    FindingForm exit;
    Trace sum;
    std::vector<WeightPtr> weights;
  };
  struct Suspect {
    int steps = 0;
    int absence = 0;
    std::uint64_t term = 0;  // This value had the term's graph, if it was cut as a whole.
    std::optional<Sighting> seen;
  };
  // What a line has added in the pass before.
  struct Addition {
    std::uint64_t id = 0;
    double number = std::numeric_limits<double>::quiet_NaN();
    std::map<std::uint64_t, double> ratios;  // They are to the numbers that left at each line.
  };

  void examine(const Pass& pass, const LossSum& sum) {
    std::vector<std::pair<const Value*, std::vector<FoundCut>>> dead;
    std::map<std::pair<std::uint64_t, int>, Addition> latest;
    std::map<std::uint64_t, int> terms_of_line;
    for (const auto& [term, adder] : sum.constants) {
      const std::pair key(adder->trace.hash(), terms_of_line[adder->trace.hash()]++);
      const Addition& before = additions_[key];
      Addition& now = latest[key] = {adder->id, term->number};
      std::vector<FoundCut> cuts = term->source == Source::Number
                                       ? cuts_behind_number(*adder, before, now)
                                       : cuts_behind(*term, &inquiry);
      // A running mean over earlier steps is not meant to train them again.
      std::erase_if(cuts, [&](const FoundCut& each) {
        return each.cut->id < before.id ||
               survey_records().tape.was_differentiated_before(*graph_before(*each.cut));
      });
      for (const FoundCut& each : cuts) {
        if (cancels_live_term(*each.cut, sum)) return;
      }
      if (!cuts.empty()) dead.emplace_back(adder, std::move(cuts));
    }
    for (auto& [key, addition] : latest) additions_[key] = std::move(addition);
    if (dead.empty()) return;
    const std::unordered_set<const Value*> used = graphs_used_as_constants(pass, sum);
    for (const auto& [adder, cuts] : dead) {
      if (std::ranges::none_of(
              cuts, [&](const FoundCut& each) { return used.contains(graph_before(*each.cut)); }))
        suspect(cuts, *adder);
    }
  }

  // A number that changes is known by its ratio to numbers that have left torch, or by the source.
  std::vector<FoundCut> cuts_behind_number(const Value& adder, const Addition& before,
                                           Addition& now) {
    const Tape& tape = survey_records().tape;
    std::map<std::uint64_t, std::vector<Value*>> exits_of_line;
    for (Value* exit : tape.exits()) {
      if (exit->id >= tape.first_id_of_pass() && exit->id < adder.id)
        exits_of_line[exit->trace.hash()].push_back(exit);
    }
    const bool has_changed = !std::isnan(before.number) && before.number != now.number;
    std::vector<Value*> exits;
    for (const auto& [line, own] : exits_of_line) {
      double total = 0;
      for (const Value* exit : own) total += exit->number;
      const double ratio = now.ratios[line] = now.number / total;
      const auto earlier = before.ratios.find(line);
      if (has_changed && earlier != before.ratios.end() &&
          std::abs(ratio - earlier->second) < 1e-9 * std::abs(ratio))
        exits.push_back(own.front());
    }
    if (has_changed && exits.empty()) exits = exits_into(adder, inquiry);
    std::ranges::sort(exits, {}, &Value::id);
    std::vector<FoundCut> cuts;
    for (Value* exit : exits)
      std::ranges::copy(cuts_behind(*exit, &inquiry), std::back_inserter(cuts));
    return cuts;
  }

  void suspect(const std::vector<FoundCut>& cuts, const Value& adder) {
    for (const auto& [cut, exit] : cuts) {
      if (inquiry.is_settled(FindingCode::DeadLossTerm, cut->trace)) return;
      std::vector<WeightPtr> weights = weights_behind(*cut);
      if (weights.empty()) continue;
      const Value& graph = *graph_before(*cut);
      if (graph.numel == 1 && graph.differentiated_in != 0) return;
      Suspect& suspect = suspects_[cut->trace.hash()];
      suspect.term = graph.numel == 1 ? graph.id : 0;
      suspect.seen = {*cut, exit, adder.trace, std::move(weights)};
      suspect.seen->cut.inputs.clear();
      return;
    }
  }

  void report(const Suspect& suspect) {
    const auto& [cut, exit, sum, weights] = suspect.seen.value();
    inquiry.settle(FindingCode::DeadLossTerm, cut.trace);
    Diagnosis& finding = inquiry.findings.emplace_back(start_finding(
        {.code = FindingCode::DeadLossTerm, .form = form_of_cut(cut, exit), .steps = kFewSteps},
        cut.trace.resolve(), weights));
    add_cut(finding, cut);
    excuse_starving(weights);
    relate_effect(finding, sum);
  }

  std::map<std::uint64_t, Suspect> suspects_;
  std::map<std::pair<std::uint64_t, int>, Addition> additions_;
};

}  // namespace

std::unique_ptr<Detector> dead_loss_term_detector(Inquiry& inquiry) {
  return std::make_unique<DeadLossTerm>(inquiry);
}

}  // namespace torchblame::detail
