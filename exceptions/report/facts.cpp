#include "exceptions/report/facts.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace torchblame::detail {

std::int64_t Census::count(Kinds kinds) const {
  return ((kinds & kNaN) != 0 ? nans : 0) + ((kinds & kPosInf) != 0 ? pos_infs : 0) +
         ((kinds & kNegInf) != 0 ? neg_infs : 0);
}

Kinds Census::kinds() const {
  Kinds present = 0;
  for (const NonFinite kind : kEachKind) {
    if (count(kind) > 0) present |= kind;
  }
  return present;
}

const Rows* Census::rows_with(Kinds kinds) const {
  const auto found = std::ranges::find(rows, kinds, &Rows::kinds);
  return found == rows.end() ? nullptr : &*found;
}

std::int64_t TensorFacts::numel() const {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

const TensorFacts* OpFacts::operand(std::string_view argument) const {
  const auto found = std::ranges::find(operands, argument, &TensorFacts::argument);
  return found == operands.end() ? nullptr : &*found;
}

std::optional<double> OpFacts::value(std::string_view argument) const {
  if (const TensorFacts* tensor = operand(argument)) return tensor->witness;
  const auto found = std::ranges::find(numbers, argument, &NumberFacts::argument);
  return found == numbers.end() ? std::nullopt : std::optional(found->value);
}

std::optional<double> OpFacts::element(std::string_view argument, std::int64_t index) const {
  for (const NumberFacts& number : numbers) {
    if (number.argument == argument && index-- == 0) return number.value;
  }
  return std::nullopt;
}

}  // namespace torchblame::detail
