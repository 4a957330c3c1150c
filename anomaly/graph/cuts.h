#pragma once

#include <vector>

#include "anomaly/graph/graph.h"

// Follows a value that has no graph back to where it had one, for "does not require grad".

namespace torchblame::detail {

/// A place where a value has lost its graph.
struct Cut {
  CutKind kind;
  const Value* value;     ///< This is the first value without the graph.
  const Value* place;     ///< The program has made the cut with the op of this one.
  bool is_guess = false;  ///< See `CutFacts::is_guess`.
};

/// Of several cuts, the one for which this is largest is the likeliest to be a mistake.
int suspicion_of(CutKind kind, bool is_guess = false);

/// The nearest cut on each path behind a value of a report's graph, likeliest first.
std::vector<Cut> nearest_cuts(const Graph& graph, const Value& start);

}  // namespace torchblame::detail
