#include "anomaly/nonfinite/branches.h"

namespace torchblame::detail {

bool is_in_unselected_branch(const Origin& origin, Edges roots) {
  const auto is_zero = [](const TensorFacts& operand) { return operand.witness == 0.0; };
  const auto selects = [](const Node& node) {
    const Family family = row_of_node(node.name()).family;
    return family == Family::Where || family == Family::MaskedFill;
  };
  const auto has_made_it = [&](const Node& node) {
    return node.sequence_nr() == origin.context.node_sequence;
  };
  const auto& operands = origin.facts.operands;
  return origin.kind == kNaN && origin.context.in_backward && !operands.empty() &&
         is_zero(operands.front()) && find_upstream(roots, has_made_it, selects);
}

}  // namespace torchblame::detail
