#include "exceptions/wording/tensor_text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>

#include "exceptions/report/text.h"

namespace torchblame::detail {
namespace {

std::string rows_text(const Rows* rows, const std::vector<std::int64_t>& shape) {
  const std::int64_t total = shape.front();
  if (rows == nullptr || total < 2) return {};
  if (rows->count == total && rows->column && shape.size() > 1 && shape.back() > 1) {
    return shape.size() == 2
               ? fmt::format(", all in column {}", *rows->column)
               : fmt::format(", all at index {} of the last dimension", *rows->column);
  }
  if (rows->count == total) return ", in every row";
  if (rows->count == 1) return fmt::format(", all in row {}", rows->first.front());
  const std::int64_t unlisted = rows->count - std::ssize(rows->first);
  return fmt::format(", in rows {}{}", fmt::join(rows->first, ", "),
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

std::string tensor_text(const TensorFacts& tensor) {
  if (tensor.is_number && tensor.witness) return number_text(*tensor.witness);
  std::string text = fmt::format("{}{} {}", tensor.dtype, list_text(tensor.shape), tensor.device);
  if (tensor.overwritten) return text + ", overwritten in place";
  if (!tensor.census || tensor.numel() == 0) return text;
  const Census& census = *tensor.census;
  for (const NonFinite kind : kEachKind) {
    if (census.count(kind) > 0)
      text += fmt::format(", {} {}", census.count(kind), kinds_text(kind));
  }
  if (!census.min || !census.max) return text;
  const char* measure = tensor.is_complex ? "of magnitude " : "";
  if (*census.min == *census.max) {
    const char* which = census.kinds() != 0 ? "the rest " : (tensor.numel() > 1 ? "all " : "");
    return text + fmt::format(", {}{}{}", which, measure, number_text(*census.min));
  }
  if (tensor.largest > 0) text += census.kinds() == 0 ? ", all finite" : ", the rest";
  const std::string_view comma = census.kinds() == 0 ? "," : "";
  return text + fmt::format("{} {}{} .. {}", comma, measure, number_text(*census.min),
                            number_text(*census.max));
}

std::string damage_text(const TensorFacts& tensor, Kinds kinds, std::string_view verb) {
  if (!tensor.census || tensor.census->kinds() == 0) {
    return fmt::format("values {} {}", verb, kinds_text(kinds));
  }
  const Census& census = *tensor.census;
  if (tensor.numel() == 1) return fmt::format("the value {} {}", verb, kinds_text(census.kinds()));
  // An Inf of the other sign beside the one meant is most often a mask.
  const Kinds shown = census.count(kinds) > 0 ? kinds & census.kinds() : census.kinds();
  // The rows of a view are not those of the tensor whose name it goes by.
  const bool has_rows = !tensor.name || tensor.viewing == Viewing::Whole;
  return fmt::format("{} of {} values {} {}{}", census.count(shown), tensor.numel(), verb,
                     kinds_text(shown),
                     has_rows ? rows_text(census.rows_with(shown), tensor.shape) : "");
}

std::string path_text(const Name& name) {
  if (!name.key) return name.path;
  return name.path.empty() ? *name.key : fmt::format("{} of {}", *name.key, name.path);
}

std::string name_or(const std::optional<Name>& name, std::string otherwise) {
  static constexpr std::array kRoles{"parameter ",  "buffer ",    "optimizer state ",
                                     "the step's ", "attribute ", ""};
  if (!name) return otherwise;
  return fmt::format("{}{}", kRoles.at(static_cast<std::size_t>(name->role)), path_text(*name));
}

std::string name_text(const TensorFacts& tensor) {
  if (!tensor.name) return {};
  std::string name = name_or(tensor.name, "");
  if (tensor.viewing == Viewing::Whole || tensor.name->role == TensorRole::Variable) return name;
  return tensor.viewing == Viewing::Otherwise ? "a view of " + name : name + ", transposed";
}

}  // namespace torchblame::detail
