#pragma once

#include <optional>
#include <string>

#include "anomaly/graph/nodes.h"
#include "anomaly/nonfinite/origin.h"

namespace torchblame::detail {

/// What only the graph of a backward pass can tell of a birth in it. It outlives that graph.
struct GraphClues {
  bool in_unselected_branch = false;
  /// The custom Function whose `backward` returned the value without running any op.
  struct Function {
    std::string name;
    Lineage lineage;
    std::optional<std::int64_t> step;
  };
  std::optional<Function> function;
};

GraphClues find_graph_clues(const Origin& origin, Edges roots);

/// Blames the line where a value was born. The caller adds what the value went on to do.
Diagnosis explain_birth(const Origin& origin, const GraphClues& clues = {});

/// The cause of a value's blamed birth, if its operands prove one.
std::optional<Cause> cause_of(const Origin& origin);

}  // namespace torchblame::detail
