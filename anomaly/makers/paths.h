#pragma once

#include <vector>
#include "anomaly/makers/history.h"
#include "anomaly/makers/lead.h"

// Searches all that a tensor was computed from.

namespace torchblame::detail {

/// Says why the graph of `output` does not reach `input`. The lead is `Introduced` for a cut on the
/// way, `Earliest` if the input was used before it required grad, and `FirstFilled` if it was made
/// after the output.
std::optional<Lead> find_cut(const History& history, const Sight& input, const Sight& output);

/// The makings that a tensor descends from, nearest first.
struct Ancestry {
  std::vector<const Making*> makings;
  bool is_complete = true;  ///< Each of their operands was made by one of them.
};
Ancestry ancestry_of(const History& history, const Sight& sight);

}  // namespace torchblame::detail
