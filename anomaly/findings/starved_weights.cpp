#include "anomaly/findings/starved_weights.h"

#include <algorithm>
#include <tuple>

#include "anomaly/findings/describe.h"
#include "anomaly/findings/lost_graphs.h"

namespace torchblame::detail {
namespace {

bool is_log_or_loss(const Value* value) {
  while (!value->inputs.empty() && value->op != nullptr &&
         (value->passes_on() || value->op->has(kSelects) || value->is(Math::Negate)))
    value = value->inputs[0];
  if (value->op == nullptr) return false;
  const Family family = value->op->family;
  return value->is(Math::LogSoftmax, Math::LogSigmoid) || family == Family::Log ||
         family == Family::Loss || family == Family::ClassLoss;
}

bool takes_label(const Value& user, const Value& constant) {
  if (user.op == nullptr) return false;
  if (user.is(Math::Multiply)) {
    return std::ranges::any_of(
        user.inputs, [](const Value* each) { return each->has_graph && is_log_or_loss(each); });
  }
  return encoding_of(constant.form.type) == nullptr ||
         user.is(Math::Subtract, Math::SubtractFrom) || user.op->family == Family::Loss ||
         user.op->family == Family::ClassLoss;
}

// Goes back from each constant that the graph has read, once for each way of using it.
std::vector<Route> routes_into(const Pass& pass, bool follows_exits, Inquiry& inquiry) {
  std::vector<std::pair<Value*, Route>> pending;
  for (const Value* user : pass.differentiated) {
    if (user->source == Source::Function) continue;
    for (Value* input : user->inputs) {
      if (!input->has_graph)
        pending.emplace_back(input, Route{.reader = user, .is_label = takes_label(*user, *input)});
    }
  }
  std::vector<Route> routes;
  std::set<std::tuple<const Value*, const Value*, bool, bool>> seen;
  while (!pending.empty()) {
    auto [value, route] = pending.back();
    pending.pop_back();
    if (!seen.emplace(value, route.exit, route.is_label, route.is_detached).second) continue;
    if (value->source == Source::Exit) route.exit = value;
    if (value->cut) routes.emplace_back(route).cut = value;
    if (value->source == Source::Lift && follows_exits) {
      for (Value* exit : exits_into(*value, pass.graph, inquiry))
        pending.emplace_back(exit, Route{nullptr, exit, value, route.is_label});
    }
    route.is_detached |= value->is(Special::Detach);
    for (Value* input : value->inputs) {
      if (input->has_graph) continue;
      Route further = route;
      further.is_label |= value->op != nullptr && value->op->takes_indices() &&
                          !value->is(Math::Scatter) && encoding_of(input->form.type) == nullptr;
      pending.emplace_back(input, further);
    }
  }
  return routes;
}

}  // namespace

void StarvedWeights::see_pass(const Pass& pass) {
  if (needs() != Surveying::Ops || pass.differentiated.empty()) return;
  const auto is_due = [&](const WeightPtr& weight) {
    const auto found = starving_.find(weight);
    return found != starving_.end() && found->second.steps == kManySteps - 1;
  };
  // Inputs come before their results, so one sweep finds all that the weights have gone into.
  ska::flat_hash_set<const Value*> fed;
  bool has_exit = false;
  for (const Value& value : pass.graph.values()) {
    if (!is_due(value.weight) &&
        std::ranges::none_of(value.inputs, [&](const Value* each) { return fed.count(each) > 0; }))
      continue;
    fed.insert(&value);
    has_exit |= value.source == Source::Exit;
  }
  if (fed.empty()) return;

  std::vector<Route> routes = routes_into(pass, has_exit, inquiry);
  std::ranges::sort(routes, {}, [](const Route& each) { return each.cut->id; });
  std::set<WeightPtr> excused;
  std::vector<std::pair<Route, std::vector<WeightPtr>>> faulty;
  for (const Route& route : routes) {
    std::vector<WeightPtr> weights;
    if (fed.count(route.cut) > 0)
      std::ranges::copy_if(weights_behind(*route.cut), std::back_inserter(weights), is_due);
    const Intent intent = weights.empty() ? Intent::Unrelated : judge(route);
    if (intent == Intent::Meant) excused.insert(weights.begin(), weights.end());
    if (intent == Intent::Faulty) faulty.emplace_back(route, std::move(weights));
  }
  // One line can cut many times, and gets one finding for all its weights.
  std::map<std::pair<std::string, int>, std::pair<Route, std::vector<WeightPtr>>> by_line;
  for (auto& [route, weights] : faulty) {
    std::erase_if(weights, [&](const WeightPtr& each) { return excused.contains(each); });
    if (weights.empty()) continue;
    const Place place = place_of(blamed_frames(lines_of(route.cut->trace)));
    auto& all = by_line
                    .try_emplace({place.file.value_or(""), place.line.value_or(0)}, route,
                                 std::vector<WeightPtr>())
                    .first->second.second;
    all.insert(all.end(), weights.begin(), weights.end());
  }
  for (auto& [line, found] : by_line) {
    auto& [route, weights] = found;
    sort_weights(weights);
    if_still_starving_.emplace_back(explain(route, weights), weights.front());
  }
}

void StarvedWeights::see_step(const OptimizerStep& step) {
  std::set<WeightPtr> starved;
  for (const SteppedWeight& each : step.weights) {
    Weight& weight = *each.weight;
    if (weight.is_settled(code_) || !each.tensor->requires_grad()) continue;
    Starving& starving = starving_.see(each.weight, {{}, step.tick});
    const bool learns = weight.reached_at != 0 || each.tensor->grad().defined() ||
                        weight.writes->last > starving.since;
    if (!learns && ++starving.steps < kManySteps) continue;
    if (!learns) starved.insert(each.weight);
    weight.settle(code_);
    starving_.erase(each.weight);
  }
  starving_.end_step(
      [&](const WeightPtr& weight, const Starving&) { return weight->is_settled(code_); });
  std::erase_if(if_still_starving_, [&](const auto& pending) {
    const auto& [finding, weight] = pending;
    if (starving_.contains(weight)) return false;
    if (starved.contains(weight)) inquiry.findings.push_back(finding);
    return true;
  });
}

Surveying StarvedWeights::needs() const {
  if (starving_.empty()) return Surveying::Off;
  const auto is_due = [](const auto& each) { return each.second.steps == kManySteps - 1; };
  return std::ranges::any_of(starving_, is_due) ? Surveying::Ops : Surveying::Weights;
}

}  // namespace torchblame::detail
