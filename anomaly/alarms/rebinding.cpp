#include "anomaly/alarms/rebinding.h"

#include <algorithm>
#include <optional>
#include <unordered_set>

#include "anomaly/base/frontend.h"
#include "anomaly/graph/graph.h"
#include "anomaly/nonfinite/inspect.h"
#include "anomaly/tensors/storages.h"

namespace torchblame::detail {
namespace {

// A tensor has been computed from a weight, and has as many elements.
struct FromWeight {
  std::int64_t size;
  WeightUpdate update;  // The update has no op until a step has been added to the weight.
};

struct Descendants {
  std::unordered_map<const void*, FromWeight> of_weights;
  std::unordered_set<const void*> of_gradients;

  void follow(const Value& made) {
    std::optional<FromWeight> result;
    bool reads_gradient = false;
    for (const TensorRead& operand : made.reads) {
      reads_gradient |= of_gradients.contains(operand.storage);
      const auto found = of_weights.find(operand.storage);
      if (found != of_weights.end() && found->second.size == made.numel &&
          !(result && result->update.op))
        result = found->second;
    }
    if (result && !result->update.op && reads_gradient && may_be_update(*made.op))
      result->update = {result->update.old_weight, made.op, made.trace, made.tick};
    if (made.act == Act::Makes || made.act == Act::Fills) {
      of_weights.erase(made.storage);
      of_gradients.erase(made.storage);
    }
    if (result) of_weights.insert_or_assign(made.storage, *result);
    if (reads_gradient) of_gradients.insert(made.storage);
  }
};

}  // namespace

bool may_be_update(const OpInfo& op) {
  return op.is(Math::Add) || op.is(Math::Subtract) || op.is(Math::SubtractFrom) ||
         op.is(Math::AddScaled);
}

Rebinding::Rebinding(std::span<const WeakView> weights, std::span<const at::Tensor> gradients)
    : ended_at_(latest_tick()) {
  for (const WeakView& each : weights) weights_.push_back({each.storage(), each.numel()});
  for (const at::Tensor& gradient : gradients) {
    for (const at::Tensor& part : unwrapped(gradient)) gradients_.push_back(storage_of(part));
  }
}

std::unordered_map<const void*, WeightUpdate> Rebinding::follow_ops() const {
  const Graph graph(ended_at_);
  Descendants descendants{.of_gradients = {gradients_.begin(), gradients_.end()}};
  for (const auto& [storage, size] : weights_)
    descendants.of_weights.emplace(storage.last_address(), FromWeight{size, {storage}});
  for (const Value& value : graph.values()) {
    if (value.sets_values()) descendants.follow(value);
  }
  std::unordered_map<const void*, WeightUpdate> updates;
  for (const auto& [address, tensor] : descendants.of_weights) {
    // A write to the weight itself is the audit's to find.
    if (tensor.update.op && !tensor.update.old_weight.refers_to(address))
      updates.emplace(address, tensor.update);
  }
  return updates;
}

std::span<const UpdatedWeight> Rebinding::find(
    const std::function<bool(const LivingValue&)>& is_sought) {
  if (gradients_.empty()) return {};
  std::vector<LivingValue> values = living_values();
  std::erase_if(values, std::not_fn(is_sought));
  const auto id_of_value = [](const LivingValue& value) { return value.storage.id(); };
  std::erase_if(found_, [&](const UpdatedWeight& each) {
    return std::ranges::count(values, each.value.storage.id(), id_of_value) == 0;
  });
  if (values.empty() || !found_.empty()) return found_;
  const auto updates = follow_ops();
  for (const LivingValue& value : values) {
    if (const auto update = updates.find(value.storage.last_address()); update != updates.end())
      found_.push_back({update->second, value});
  }
  return found_;
}

bool Rebinding::has_weight(const void* living_storage) const {
  return std::ranges::any_of(
      weights_, [&](const Leaf& each) { return each.storage.refers_to(living_storage); });
}

bool Rebinding::has_replaced_weight() const {
  return std::ranges::any_of(follow_ops(),
                             [](const auto& each) { return !is_alive(each.second.old_weight); });
}

bool Rebinding::has_replaced_parameter() const {
  if (std::ranges::all_of(weights_, [](const Leaf& each) { return is_alive(each.storage); }))
    return false;
  const auto updates = follow_ops();
  return !updates.empty() &&
         std::ranges::any_of(parameters_in(frontend().state()), [&](const at::Tensor& each) {
           return updates.contains(storage_of(each));
         });
}

}  // namespace torchblame::detail
