#include "anomaly/findings/lost_graphs.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "anomaly/findings/describe.h"
#include "anomaly/findings/loss_sum.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxFollowedExits = 256;

// Code under no_grad is mostly meant to be there, and a comparison is seldom all that is wrong.
int rank_of(CutKind kind) {
  if (kind == CutKind::Discrete) return 2;
  return kind == CutKind::NoGrad ? 1 : 0;
}

// Reading the source is slow, and is not done for what is only logged after its backward pass.
bool has_lost_pending_graph(Value& exit) {
  Value* const root = &exit;
  bool has = false;
  each_behind({&root, 1}, [&](const Value& value) {
    has |= value.has_graph && !survey_records().tape.was_differentiated_before(value);
    return !has && !value.has_graph;
  });
  return has;
}

bool source_leads(const Value& exit, const Value& user, Inquiry& inquiry) {
  const auto [known, is_new] = inquiry.reaches.try_emplace({exit.trace.hash(), user.trace.hash()});
  if (is_new) known->second = program().may_reach(lines_of(exit.trace), lines_of(user.trace));
  return known->second;
}

}  // namespace

std::vector<Value*> exits_into(const Value& user, Inquiry& inquiry) {
  const auto all = survey_records().tape.exits();
  const std::uint64_t since = survey_records().tape.first_id_of_pass();
  // A tensor of an earlier pass, such as a batch that was read ahead, has none of this one's
  // numbers. One that is 0 is where a sum begins.
  if (user.id < since || (user.source == Source::Lift && user.numel == 1 && user.number == 0))
    return {};
  const auto id_of = [](const Value* each) { return each->id; };
  const std::ranges::subrange candidates(std::ranges::lower_bound(all, since, {}, id_of),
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
    return !(is_telling && exit->number == user.number) && has_lost_pending_graph(*exit) &&
           source_leads(*exit, user, inquiry);
  });
  return found;
}

std::vector<FoundCut> cuts_behind(Value& constant, Inquiry* inquiry) {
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
        std::ranges::copy(exits_into(value, *inquiry), std::back_inserter(starts));
      }
      return true;
    });
  }
  std::ranges::sort(cuts, {}, [](const FoundCut& each) {
    return std::pair(rank_of(each.cut->cut.value()), each.cut->id);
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
