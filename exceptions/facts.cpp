#include "exceptions/facts.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <numeric>

#include "exceptions/text.h"

namespace torchblame::detail {
namespace {

std::string rows_text(const Census& census, std::int64_t total) {
  if (census.row_count == 0 || total < 2) return {};
  if (census.row_count == total) return ", in every row";
  if (census.row_count == 1) return fmt::format(", all in row {}", census.rows.front());
  const std::int64_t unlisted = census.row_count - std::ssize(census.rows);
  return fmt::format(", in rows {}{}", fmt::join(census.rows, ", "),
                     unlisted > 0 ? fmt::format(" and {} more", unlisted) : "");
}

}  // namespace

std::string kinds_text(Kinds kinds) {
  std::vector<std::string_view> names;
  if ((kinds & kNaN) != 0) names.emplace_back("NaN");
  if ((kinds & kPosInf) != 0) names.emplace_back("+inf");
  if ((kinds & kNegInf) != 0) names.emplace_back("-inf");
  if (names.size() == kEachKind.size()) return "NaN, +inf and -inf";
  return fmt::format("{}", fmt::join(names, " and "));
}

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

std::int64_t TensorFacts::numel() const {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

const TensorFacts* OpFacts::operand(std::string_view name) const {
  const auto found = std::ranges::find(operands, name, &TensorFacts::name);
  return found == operands.end() ? nullptr : &*found;
}

std::optional<double> OpFacts::value(std::string_view name) const {
  if (const TensorFacts* tensor = operand(name)) return tensor->witness;
  const auto found = std::ranges::find(numbers, name, &NumberFacts::name);
  return found == numbers.end() ? std::nullopt : std::optional(found->value);
}

std::string type_text(const TensorFacts& tensor) {
  return tensor.dtype + list_text(tensor.shape);
}

std::string tensor_text(const TensorFacts& tensor) {
  if (tensor.is_number && tensor.witness) return number_text(*tensor.witness);
  std::string text = fmt::format("{} {}", type_text(tensor), tensor.device);
  if (tensor.overwritten) return text + ", overwritten in place";
  if (!tensor.census || tensor.numel() == 0) return text;
  const Census& census = *tensor.census;
  for (const NonFinite kind : kEachKind) {
    if (census.count(kind) > 0)
      text += fmt::format(", {} {}", census.count(kind), kinds_text(kind));
  }
  if (!census.min || !census.max) return text;
  if (*census.min == *census.max) {
    const char* which = census.kinds() != 0 ? "the rest " : (tensor.numel() > 1 ? "all " : "");
    return text + fmt::format(", {}{}", which, number_text(*census.min));
  }
  if (tensor.largest > 0) text += census.kinds() == 0 ? ", all finite" : ", the rest";
  const std::string_view comma = census.kinds() == 0 ? "," : "";
  return text +
         fmt::format("{} {} .. {}", comma, number_text(*census.min), number_text(*census.max));
}

std::string damage_text(const TensorFacts& tensor, Kinds kinds, std::string_view verb) {
  if (!tensor.census || tensor.census->kinds() == 0) {
    return fmt::format("values {} {}", verb, kinds_text(kinds));
  }
  const Census& census = *tensor.census;
  if (tensor.numel() == 1) return fmt::format("the value {} {}", verb, kinds_text(census.kinds()));
  // An Inf of the other sign beside the one meant is most often a mask.
  const Kinds shown = census.count(kinds) > 0 ? kinds & census.kinds() : census.kinds();
  return fmt::format("{} of {} values {} {}{}", census.count(shown), tensor.numel(), verb,
                     kinds_text(shown), rows_text(census, tensor.shape.front()));
}

}  // namespace torchblame::detail
