#include "anomaly/findings/added_numbers.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "anomaly/findings/lost_graphs.h"

namespace torchblame::detail {

std::vector<Value*> AddedNumber::see(double number, const Value& adder, const Graph& graph,
                                     Inquiry& inquiry) {
  constexpr double kTolerance = 1e-9;
  std::map<std::uint64_t, std::vector<Value*>> exits_of_line;
  for (Value* exit : graph.exits()) {
    if (graph.is_of_this_pass(*exit) && exit->id < adder.id)
      exits_of_line[exit->trace.hash()].push_back(exit);
  }
  const bool has_changed = !std::isnan(number_) && number_ != number;
  const auto earlier_ratios = std::exchange(ratios_, {});
  number_ = number;
  std::vector<Value*> exits;
  for (const auto& [line, own] : exits_of_line) {
    double total = 0;
    for (const Value* exit : own) total += exit->number;
    const double ratio = ratios_[line] = number / total;
    const auto earlier = earlier_ratios.find(line);
    if (has_changed && earlier != earlier_ratios.end() &&
        std::abs(ratio - earlier->second) < kTolerance * std::abs(ratio))
      exits.insert(exits.end(), own.begin(), own.end());
  }
  if (has_changed && exits.empty()) exits = exits_into(adder, graph, inquiry);
  std::ranges::sort(exits, {}, &Value::id);
  return exits;
}

}  // namespace torchblame::detail
