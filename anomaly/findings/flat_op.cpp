// Every path from a weight to the loss passes an op whose gradient is 0.

#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "anomaly/findings/describe.h"
#include "anomaly/nonfinite/host_copy.h"
#include "anomaly/record/node_trace.h"

namespace torchblame::detail {
namespace {

bool has_one_unit_axis(const Value& value) {
  return std::ranges::count(value.form.shape(), 1) == 1;
}

// A sequence or a batch may have length 1 by chance. A layer's width, or the k of topk, is chosen.
bool is_unit_axis_chosen(const Value* value) {
  while (has_one_unit_axis(*value) && value->op != nullptr) {
    if (value->is(Math::PickLargest)) return value->inputs[0]->numel > value->numel;
    if (value->op->family == Family::MatrixProduct || value->op->family == Family::Convolution) {
      const Value* weight =
          value->inputs[value->is(Family::Convolution) ? 1 : value->inputs.size() - 1];
      while (weight->passes_on()) weight = weight->inputs[0];
      const auto shape = value->form.shape();
      return weight->source == Source::Leaf && has_one_unit_axis(*weight) &&
             (value->is(Family::Convolution) ? shape[1] : shape.back()) == 1;
    }
    const auto input = std::ranges::find_if(value->inputs, [&](const Value* each) {
      return each->has_graph && each->numel == value->numel;
    });
    if (input == value->inputs.end() || !(value->passes_on() || value->op->has(kPointwise))) break;
    value = *input;
  }
  return false;
}

bool normalises_one_element(const Value& value) {
  if (value.is(Math::Softmax, Math::LogSoftmax))
    return value.axis_length() == 1 && is_unit_axis_chosen(value.inputs[0]);
  // A router that picks one expert divides its weight by a sum of one.
  if (!value.is(Math::Divide) || value.inputs.size() != 2) return false;
  const Value& sum = *value.inputs[1];
  return sum.is(Math::Sum) && sum.has_graph && sum.inputs[0] == value.inputs[0] &&
         sum.form == value.form && is_unit_axis_chosen(value.inputs[0]);
}

struct Flat {
  const OpInfo* op = nullptr;
  Trace trace;
  std::optional<Form> normalised;
};

std::optional<Flat> flat_op_of(const Value& value) {
  if (!value.has_graph) return std::nullopt;
  if (value.is(Math::Round) && !isComplexType(value.form.type)) return Flat{value.op, value.trace};
  if (normalises_one_element(value)) return Flat{value.op, value.trace, value.form};
  return std::nullopt;
}

// The edges of torch's graph that a walk has reached, and those that lie behind a flat op.
struct Frontier {
  std::vector<Edge> open;
  std::vector<std::pair<Edge, Flat>> blocked;
};

// One node stands for a whole compiled graph, whose outline says which of its edges are open.
void pass_through(const Node& node, const Graph::Outline& outline, Frontier& frontier) {
  std::unordered_map<const Value*, const Edge*> edges;
  for (std::size_t i = 0; i < outline.inputs.size(); ++i)
    edges[outline.inputs[i]] = &node.next_edge(i);
  const auto follow = [&](std::span<Value* const> roots, auto at_edge, auto stops) {
    each_behind(roots, [&](const Value& value) {
      const auto edge = edges.find(&value);
      if (edge != edges.end()) at_edge(*edge->second);
      return edge == edges.end() && value.has_graph && !stops(value);
    });
  };
  const auto open = [&](const Edge& edge) { frontier.open.push_back(edge); };
  follow(outline.outputs, open, [&](const Value& value) {
    // A custom Function may pass a gradient to any input.
    if (value.source == Source::Function) std::ranges::for_each(node.next_edges(), open);
    const std::optional<Flat> flat = flat_op_of(value);
    if (!flat) return false;
    const auto block = [&](const Edge& edge) { frontier.blocked.emplace_back(edge, *flat); };
    follow(value.inputs, block, [](const Value& /*behind*/) { return false; });
    return true;
  });
}

class FlatOp final : public Detector {
 public:
  using Detector::Detector;

  // This walks torch's own graph, which is whole even where ours is not.
  void see_pass(const Pass& pass) override {
    const auto is_open = [](const WeightPtr& each) { return !each->is_settled(kCode); };
    if (pass.differentiated.empty() || std::ranges::none_of(pass.reached, is_open)) return;
    std::unordered_map<std::uint64_t, Flat> flat_nodes;
    for (const Value& value : pass.graph.values()) {
      const std::optional<Flat> flat = flat_op_of(value);
      if (!flat) continue;
      flat_nodes[value.node] = *flat;
      // A division in place makes one more node after its own, for a copy of its target.
      if (value.is(Math::Divide)) flat_nodes[value.node - 1] = *flat;
    }
    std::unordered_set<const Node*> seen;
    Frontier frontier{{pass.roots.begin(), pass.roots.end()}};
    while (!frontier.open.empty()) {
      walk(std::exchange(frontier.open, {}), seen, [&](const Node& node) {
        if (const Graph::Outline* outline = pass.graph.outline_of(node.sequence_nr());
            outline != nullptr && is_custom_function(node) &&
            outline->inputs.size() == node.num_outputs()) {
          pass_through(node, *outline, frontier);
          return true;
        }
        const auto flat = flat_nodes.find(node.sequence_nr());
        if (flat == flat_nodes.end() || op_of_node(node.name()) != flat->second.op->stem)
          return false;
        for (const Edge& edge : node.next_edges())
          frontier.blocked.emplace_back(edge, flat->second);
        return true;
      });
    }
    std::set<WeightPtr> blocked;
    for (const auto& each : frontier.blocked) {
      walk({&each.first, 1}, seen, [&](const Node& behind) {
        const at::Tensor* leaf = leaf_of(behind);
        const WeightPtr weight = leaf == nullptr ? nullptr : pass.ledger.find(*leaf);
        if (weight) blocked.insert(weight);
        if (weight && is_open(weight)) streaks_[weight].flat = each.second;
        return false;
      });
    }
    for (const WeightPtr& weight : pass.reached) {
      if (blocked.contains(weight)) continue;
      weight->settle(kCode);
      streaks_.erase(weight);
    }
  }

  void see_step(const OptimizerStep& step) override {
    std::map<std::uint64_t, std::vector<WeightPtr>> due_by_line;
    for (const SteppedWeight& each : step.weights) {
      const auto found = streaks_.find(each.weight);
      if (found == streaks_.end() || !step.is_fresh(*each.weight)) continue;
      FlatStreak& streak = found->second;
      streak.absence = 0;
      // Rounding leaves a little of the gradient of a quotient.
      if (++streak.steps == kFewSteps && !streak.flat.op->is(Math::Divide))
        streak.gradient = HostCopy::of(each.tensor->grad());
      if (streak.steps < kManySteps) continue;
      each.weight->settle(kCode);
      // A hook, or a term that the program adds by hand, can give a gradient all the same.
      const auto& gradient = streak.gradient;
      if (gradient && gradient->has_arrived() && !gradient->is_all_zero())
        inquiry.settle(kCode, streak.flat.trace);
      due_by_line[streak.flat.trace.hash()].push_back(each.weight);
    }
    for (const auto& [line, weights] : due_by_line) report(streaks_.at(weights[0]).flat, weights);
    streaks_.end_step(
        [](const WeightPtr&, const FlatStreak& each) { return each.steps == kManySteps; });
  }

  Surveying needs() const override { return streaks_.empty() ? Surveying::Off : Surveying::Ops; }

 private:
  static constexpr FindingCode kCode = FindingCode::FlatOp;

  struct FlatStreak : Streak {
    Flat flat;
    std::optional<HostCopy> gradient;
  };

  static void walk(Edges roots, std::unordered_set<const Node*>& seen,
                   const std::function<bool(const Node&)>& stops) {
    const auto enters = [&](const NodePtr& node) {
      return seen.insert(node.get()).second && !stops(*node);
    };
    walk_nodes(roots, enters, [](const NodePtr& /*node*/) {});
  }

  void report(const Flat& flat, const std::vector<WeightPtr>& weights) {
    if (inquiry.is_settled(kCode, flat.trace)) return;
    FindingFacts facts{.code = kCode, .steps = kManySteps, .op = flat.op->stem};
    if (flat.normalised) facts.tensors = {facts_of(*flat.normalised)};
    inquiry.findings.push_back(start_finding(std::move(facts), flat.trace.resolve(), weights));
  }

  Streaks<WeightPtr, FlatStreak> streaks_;
};

}  // namespace

std::unique_ptr<Detector> flat_op_detector(Inquiry& inquiry) {
  return std::make_unique<FlatOp>(inquiry);
}

}  // namespace torchblame::detail
