#include "anomaly/findings/lost_graphs.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "anomaly/findings/describe.h"
#include "anomaly/findings/loss_sum.h"
#include "anomaly/graph/cuts.h"
#include "exceptions/report/text.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxFollowedExits = 256;

// Reading the source is slow, and is not done for what is only logged after its backward pass.
bool has_lost_pending_graph(Value& exit, const Graph& graph) {
  Value* const root = &exit;
  bool has = false;
  each_behind({&root, 1}, [&](const Value& value) {
    has |= value.has_graph && !graph.was_differentiated_before(value);
    return !has && !value.has_graph;
  });
  return has;
}

bool source_leads(const Value& exit, const Value& user, Inquiry& inquiry) {
  const auto [known, is_new] = inquiry.reaches.try_emplace({exit.trace.hash(), user.trace.hash()});
  if (is_new) known->second = program().may_reach(lines_of(exit.trace), lines_of(user.trace));
  return known->second;
}

// The source does not tell two calls of one function apart, such as validation's and training's.
void drop_those_of_other_calls(std::vector<Value*>& exits, const Value& user) {
  if (std::ranges::all_of(exits, [&](const Value* each) { return each->trace == exits[0]->trace; }))
    return;
  const Stack own = lines_of(user.trace);
  if (own.empty()) return;
  const auto is_own_function = [&](const StackFrame& frame) {
    return frame.function == own.back().function && frame.file == own.back().file;
  };
  const auto is_same_line = [](const StackFrame& one, const StackFrame& other) {
    return one.line == other.line && one.file == other.file;
  };
  std::unordered_set<std::uint64_t> seen;
  std::unordered_set<std::uint64_t> of_other_calls;
  for (const Value* exit : exits) {
    if (!seen.insert(exit->trace.hash()).second) continue;
    const Stack stack = lines_of(exit->trace);
    const bool is_in_own_call = stack.size() >= own.size() &&
                                std::equal(own.begin(), own.end() - 1, stack.begin(), is_same_line);
    if (!is_in_own_call && std::ranges::any_of(stack, is_own_function))
      of_other_calls.insert(exit->trace.hash());
  }
  if (of_other_calls.size() == seen.size()) return;
  std::erase_if(exits,
                [&](const Value* each) { return of_other_calls.contains(each->trace.hash()); });
}

}  // namespace

std::vector<Value*> exits_into(const Value& user, const Graph& graph, Inquiry& inquiry) {
  const auto all = graph.exits();
  // A tensor that is 0 is where a sum begins.
  if (user.source == Source::Lift && user.numel == 1 && user.number == 0) return {};
  const auto id_of = [](const Value* each) { return each->id; };
  const std::ranges::subrange candidates(std::ranges::lower_bound(all, user.made_for, {}, id_of),
                                         std::ranges::lower_bound(all, user.id, {}, id_of));
  // A whole number, such as a loss of 1, may well have been written as one.
  const bool is_telling = user.source == Source::Lift && user.number != std::trunc(user.number);
  auto latest = candidates | std::views::reverse | std::views::take(kMaxFollowedExits);
  std::vector<Value*> found;
  std::ranges::copy_if(latest, std::back_inserter(found), [&](const Value* exit) {
    return is_telling && exit->number == user.number;
  });
  // The source also leads here from all that the one number was computed from.
  if (!found.empty() && user.numel == 1) return found;
  std::ranges::copy_if(latest, std::back_inserter(found), [&](Value* exit) {
    return !(is_telling && exit->number == user.number) && has_lost_pending_graph(*exit, graph) &&
           source_leads(*exit, user, inquiry);
  });
  drop_those_of_other_calls(found, user);
  return found;
}

std::vector<FoundCut> cuts_behind(Value& constant, const Graph& graph, Inquiry* inquiry) {
  std::vector<FoundCut> cuts;
  std::vector<Value*> starts{&constant};
  std::unordered_set<const Value*> seen;
  while (!starts.empty()) {
    Value* const start = starts.back();
    starts.pop_back();
    each_behind({&start, 1}, [&](const Value& value) {
      if (value.has_graph || is_switched_off(value) || !seen.insert(&value).second) return false;
      if (value.cut) cuts.push_back({&value, start->source == Source::Exit ? start : nullptr});
      if (value.source == Source::Lift && inquiry != nullptr) {
        std::ranges::copy(exits_into(value, graph, *inquiry), std::back_inserter(starts));
      }
      return true;
    });
  }
  std::ranges::sort(cuts, {}, [](const FoundCut& each) {
    return std::pair(-suspicion_of(each.cut->cut.value()), each.cut->id);
  });
  return cuts;
}

FindingForm form_of_cut(const Value& cut, FindingForm exit) {
  if (cut.cut == CutKind::NoGrad || cut.cut == CutKind::Discrete) return FindingForm::Usual;
  if (exit == FindingForm::NumPy) return exit;
  if (cut.cut != CutKind::Detach) return FindingForm::Usual;
  const Stack stack = lines_of(cut.trace);
  if (is_one_of(called_at(stack).function, {"tensor", "new_tensor"})) return FindingForm::Copy;
  return contains(place_of(stack).source.value_or("detach"), "detach") ? FindingForm::Usual
                                                                       : FindingForm::Implicit;
}

std::vector<WeightPtr> weights_behind(const Value& cut) {
  std::vector<WeightPtr> weights;
  std::vector<Value*> inside_functions;
  const auto note = [&](const Value& value) {
    if (value.weight && value.weight->is_optimised) weights.push_back(value.weight);
    return value.source != Source::Leaf;
  };
  each_behind(cut.inputs, [&](Value& value) {
    if (value.source == Source::Function) inside_functions.push_back(&value);
    return value.has_graph && value.source != Source::Function && note(value);
  });
  each_behind(inside_functions, note);
  sort_weights(weights);
  return weights;
}

}  // namespace torchblame::detail
