#include "anomaly/graph/cuts.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <set>

namespace torchblame::detail {
namespace {

// A number has no address. It is known again by its value, or else guessed to be the latest that
// has left a graph. A whole number, such as a loss of 0, was most likely written as one.
std::optional<Cut> cut_before_lift(const Graph& graph, const Value& lift) {
  const bool is_whole = lift.number == std::trunc(lift.number);
  for (const Value* exit : graph.exits() | std::views::reverse) {
    if (exit->cut && exit->id < lift.id && exit->number == lift.number && !is_whole)
      return Cut{CutKind::Item, exit, exit};
  }
  if (is_whole && lift.numel == 1) return std::nullopt;
  for (std::uint64_t id = lift.id; id-- > lift.made_for;) {
    const Value& each = *graph.find(id);
    if ((each.cut == CutKind::Detach || each.cut == CutKind::Item) && !each.reads_freed_graph)
      return Cut{*each.cut, &each, &each, true};
  }
  return std::nullopt;
}

// A view of a detached tensor looks like `.data` if the op that made it was not logged.
Cut unseen_cut(const Value& value) {
  for (const Value* each = value.earlier; each != nullptr && !each->sets_values();
       each = each->earlier) {
    if (each->cut == CutKind::Detach) return {CutKind::Detach, each, each};
  }
  return {CutKind::Data, &value, &value};
}

bool reads_as_target(const Value& reader, const Value* input) {
  return std::ranges::any_of(reader.reads, [&](const TensorRead& read) {
    return read.value == input && reader.op->arguments[read.argument].name == "target";
  });
}

}  // namespace

// Targets are made under no_grad on purpose, and masks are seldom to blame.
int suspicion_of(CutKind kind, bool is_guess) {
  if (is_guess) return 2;
  if (kind == CutKind::Discrete) return 1;
  return kind == CutKind::NoGrad ? 3 : 4;
}

std::vector<Cut> nearest_cuts(const Graph& graph, const Value& start) {
  struct Path {
    const Value* value;
    const Value* reader;  // This is the latest op on the way that has computed anything.
    bool is_to_target;
  };
  std::vector<std::pair<Cut, bool>> found;
  ska::flat_hash_set<const Value*> seen;
  for (std::vector<Path> pending{{&start, nullptr, false}}; !pending.empty();) {
    const auto [value, reader, is_to_target] = pending.back();
    pending.pop_back();
    if (value->has_graph || !seen.insert(value).second) continue;
    std::optional<Cut> cut;
    if (value->is_cut_unseen) {
      cut = unseen_cut(*value);
    } else if (value->source == Source::Lift) {
      cut = cut_before_lift(graph, *value);
    } else if (value->cut && value->cut != CutKind::Data) {
      // Under no_grad, a view of a weight still requires grad until an op has read it.
      const bool is_readers = value->source == Source::View && reader != nullptr;
      cut = {*value->cut, value, is_readers ? reader : value};
    }
    if (cut) found.emplace_back(*cut, is_to_target);
    if (cut || value->cut) continue;
    for (const Value* input : value->inputs | std::views::reverse)
      pending.push_back({input, value->sets_values() ? value : reader,
                         is_to_target || reads_as_target(*value, input)});
  }
  // Among equals the first operand wins, as that is the prediction more often than not.
  std::ranges::stable_sort(found, std::greater<>(), [](const auto& each) {
    return std::pair(!each.second, suspicion_of(each.first.kind, each.first.is_guess));
  });
  std::vector<Cut> cuts;
  std::set<std::pair<CutKind, std::uint64_t>> places;
  for (const auto& [cut, is_to_target] : found) {
    if (places.emplace(cut.kind, cut.place->trace.hash()).second) cuts.push_back(cut);
  }
  return cuts;
}

}  // namespace torchblame::detail
