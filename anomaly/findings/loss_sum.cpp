#include "anomaly/findings/loss_sum.h"

#include <algorithm>

#include "anomaly/graph/graph.h"

namespace torchblame::detail {
namespace {

bool adds_inputs(const Value& value) {
  return value.is(Family::Stack, Family::Concatenate) ||
         (value.is(Math::Add, Math::Subtract, Math::SubtractFrom) && value.numel == 1);
}

bool scales_input(const Value& value) {
  if (value.passes_on() ||
      value.is(Math::Negate, Math::Sum, Math::Mean, Math::Add, Math::Subtract, Math::SubtractFrom))
    return true;
  if (!value.is(Math::Multiply, Math::Divide) || value.inputs.size() != 2) return false;
  const bool is_first = value.inputs[0]->has_graph;
  const Value& factor = *value.inputs[is_first ? 1 : 0];
  return !factor.has_graph && factor.numel == 1 && (is_first || value.is(Math::Multiply));
}

}  // namespace

bool is_switched_off(const Value& value) {
  return value.is(Math::Multiply) && std::ranges::any_of(value.inputs, [](const Value* input) {
           return input->source == Source::Number && input->number == 0;
         });
}

LossSum::LossSum(Value& loss) {
  Value* const root = &loss;
  each_behind({&root, 1}, [&](Value& value) {
    if (!value.has_graph || is_switched_off(value)) return false;
    members.insert(&value);
    if (!adds_inputs(value) && !scales_input(value)) {
      terms.push_back(&value);
      return false;
    }
    for (Value* input : value.inputs) {
      if (adds_inputs(value) && !input->has_graph && input->numel == 1)
        constants.push_back({input, &value});
    }
    return true;
  });
}

}  // namespace torchblame::detail
