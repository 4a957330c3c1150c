#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "anomaly/base/torch_compat.h"

// Walks over an autograd graph.

namespace torchblame::detail {

using Edges = std::span<const Edge>;

/// Asks `enters` about the node behind each edge. Those for which that is true are visited, depth
/// first, and the walk goes on behind them. Reports name weights in this order.
template <class Enters, class Visit>
void walk_nodes(Edges roots, Enters enters, const Visit& visit) {
  std::vector<const NodePtr*> pending;
  for (Edges edges = roots;;) {
    for (const Edge& edge : edges) {
      if (edge.function && enters(edge.function)) pending.push_back(&edge.function);
    }
    if (pending.empty()) return;
    const NodePtr& node = *pending.back();
    pending.pop_back();
    visit(node);
    edges = node->next_edges();
  }
}

/// Visits each node that a backward pass from `roots` runs, given the `wanted` inputs if any.
void each_node(Edges roots, Edges wanted, const std::function<void(const NodePtr&)>& visit);

/// Visits each node behind `roots` whose topological number is at least `height`.
void each_node_above(Edges roots, std::uint64_t height,
                     const std::function<void(const NodePtr&)>& visit);

/// The leaf that a node accumulates into, or null.
const at::Tensor* leaf_of(const Node& node);

/// The nearest node that `matches` among those whose gradient flows into one that `is_target`,
/// within a few nodes.
NodePtr find_upstream(Edges roots, const std::function<bool(const Node&)>& is_target,
                      const std::function<bool(const Node&)>& matches);

/// True if the graph was computed from a batch with no rows: some of its tensors are empty, none
/// because it was picked from one that is not, and no layer has had any input.
bool is_of_empty_batch(Edges roots);

/// The node that an in-place op on a view has wrapped, or `node` itself.
NodePtr without_view_wrapper(const NodePtr& node);

/// The arguments of one call of `backward` or `grad`.
struct BackwardRequest {
  std::vector<Edge> roots;
  std::vector<Edge> wanted;  ///< These are its `inputs`. It wants every leaf if there are none.
  /// These are the tensors behind `roots`, and any that have no graph. C++ callers do not give
  /// them.
  std::vector<at::Tensor> outputs;
  std::vector<at::Tensor> inputs;  ///< These are the tensors behind `wanted`, likewise.
  bool keep_graph = false;
  bool accumulates = true;  ///< This is true for `backward`, and false for `grad`.
};

}  // namespace torchblame::detail
