#pragma once

#include <vector>

#include "anomaly/graph/trail.h"

// Searches all that a tensor was computed from.

namespace torchblame::detail {

/// Says why the graph of `output` does not reach `input`. The end is `Introduced` for a cut on the
/// way, `Earliest` if the input was used before it required grad, and `FirstFilled` if it was made
/// after the output.
std::optional<TrailEnd> why_unreached(const TensorRead& input, const TensorRead& output);

/// The results of ops that a tensor descends from, nearest first.
struct Ancestry {
  std::vector<const Value*> values;
  bool is_complete = true;  ///< Each operand of those ops is among them.
};

Ancestry ancestry_of(const TensorRead& read);

}  // namespace torchblame::detail
