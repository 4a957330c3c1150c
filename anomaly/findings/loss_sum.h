#pragma once

#include <unordered_set>
#include <vector>

#include "anomaly/graph/value.h"

namespace torchblame::detail {

/// A loss, taken apart as far as it is a weighted sum.
struct LossSum {
  explicit LossSum(Value& loss);

  struct Term {
    Value* value;
    const Value* sum;  ///< This has added it.
  };
  std::vector<Term> constants;  ///< Each has one element and no graph.
  std::vector<Value*> terms;    ///< Each has a graph, and is no sum.
  std::unordered_set<const Value*> members;
};

/// True for a product with the number 0, by which programs switch a term off.
bool is_switched_off(const Value& value);

}  // namespace torchblame::detail
