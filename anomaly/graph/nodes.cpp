#include "anomaly/graph/nodes.h"

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/tensor.h>

#include <algorithm>
#include <limits>
#include <unordered_map>
#include <utility>

#include "anomaly/ops/op_table.h"

namespace torchblame::detail {
namespace {

constexpr int kMaxDistance = 4;

// This maps each node to those that send it a gradient.
using Senders = std::unordered_multimap<const Node*, const NodePtr*>;

void add_sender(Senders& senders, const NodePtr& node) {
  for (const Edge& edge : node->next_edges()) senders.emplace(edge.function.get(), &node);
}

bool made_empty_tensor(const Node& node) {
  if (node.num_inputs() == 0 || node.input_metadata(0).is_nested_tensor()) return false;
  return std::ranges::any_of(node.input_metadata(0).shape_as_dim_vector(),
                             [](const c10::SymInt& size) { return size.maybe_as_int() == 0; });
}

// Visits the senders of `level`, then theirs, until `visit` returns false.
template <class Visit>
void climb(const Senders& senders, std::vector<const Node*> level, int distance, Visit visit) {
  ska::flat_hash_set<const Node*> seen;
  for (; !level.empty() && distance > 0; --distance) {
    for (const Node* node : std::exchange(level, {})) {
      for (auto [sender, end] = senders.equal_range(node); sender != end; ++sender) {
        if (!seen.insert(sender->second->get()).second) continue;
        if (!visit(*sender->second)) return;
        level.push_back(sender->second->get());
      }
    }
  }
}

// Visits each node once, and goes on only into those that are `wanted`.
template <class Wanted, class Visit>
void walk_once(Edges roots, const Wanted& is_wanted, const Visit& visit) {
  ska::flat_hash_set<const Node*> seen;
  const auto enters = [&](const NodePtr& node) {
    // A node with one owner is reached once.
    return is_wanted(*node) && (node.use_count() == 1 || seen.insert(node.get()).second);
  };
  walk_nodes(roots, enters, visit);
}

}  // namespace

void each_node_above(Edges roots, std::uint64_t height,
                     const std::function<void(const NodePtr&)>& visit) {
  walk_once(
      roots, [&](const Node& node) { return height == 0 || node.topological_nr() >= height; },
      visit);
}

void each_node(Edges roots, Edges wanted, const std::function<void(const NodePtr&)>& visit) {
  if (wanted.empty()) {
    each_node_above(roots, 0, visit);
    return;
  }
  std::vector<const Node*> targets;
  // What lies lower cannot lead to them, and may be the whole history of an inner loop.
  auto lowest = std::numeric_limits<std::uint64_t>::max();
  for (const Edge& edge : wanted) {
    if (!edge.function) continue;
    lowest = std::min(lowest, edge.function->topological_nr());
    targets.push_back(edge.function.get());
    if (leaf_of(*edge.function) != nullptr) visit(edge.function);
  }
  Senders senders;
  each_node_above(roots, lowest, [&](const NodePtr& node) { add_sender(senders, node); });
  climb(senders, std::move(targets), std::numeric_limits<int>::max(), [&](const NodePtr& node) {
    visit(node);
    return true;
  });
}

const at::Tensor* leaf_of(const Node& node) {
  if (node.num_outputs() != 0) return nullptr;
  const auto* accumulator = dynamic_cast<const torch::autograd::AccumulateGrad*>(&node);
  return accumulator == nullptr ? nullptr : &accumulator->variable;
}

NodePtr find_upstream(Edges roots, const std::function<bool(const Node&)>& is_target,
                      const std::function<bool(const Node&)>& matches) {
  Senders senders;
  std::vector<const Node*> targets;
  each_node_above(roots, 0, [&](const NodePtr& node) {
    add_sender(senders, node);
    if (is_target(*node)) targets.push_back(node.get());
  });
  NodePtr found;
  climb(senders, std::move(targets), kMaxDistance, [&](const NodePtr& node) {
    if (matches(*node)) found = node;
    return !found;
  });
  return found;
}

bool is_of_empty_batch(Edges roots) {
  bool has_empty = false;
  bool has_rows = false;
  // A GPU's every step asks, and there the first layer that has had rows ends the walk.
  const auto is_undecided = [&](const Node& /*node*/) { return !has_rows; };
  walk_once(roots, is_undecided, [&](const NodePtr& node) {
    const OpRow& row = row_of_node(node->name());
    if (!made_empty_tensor(*node)) {
      has_rows |= row.family == Family::MatrixProduct || row.family == Family::Convolution;
      return;
    }
    has_empty = true;
    has_rows |= (row.traits & kCopies) != 0 &&
                std::ranges::any_of(node->next_edges(), [](const Edge& edge) {
                  return edge.function && leaf_of(*edge.function) == nullptr &&
                         !made_empty_tensor(*edge.function);
                });
  });
  return has_empty && !has_rows;
}

NodePtr without_view_wrapper(const NodePtr& node) {
  const auto* wrapper = dynamic_cast<const torch::autograd::CopySlices*>(node.get());
  return wrapper != nullptr && wrapper->fn ? wrapper->fn : node;
}

}  // namespace torchblame::detail
