#include "cuda_assert/checks/predicate_source.h"

#include <c10/util/Exception.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <sstream>
#include <utility>

#include "cuda_assert/kernels/kernel_abi.h"
#include "cuda_assert/kernels/kernel_sources.h"
#include "exceptions/report/text.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxSourceBytes = 65536;

using Tokens = std::vector<std::string_view>;

bool is_word_character(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_';
}

// Words and single marks, without comments, literals and preprocessor lines.
Tokens tokenize(std::string_view text) {
  Tokens tokens;
  const auto skip_past = [&](std::string_view end, std::size_t from) {
    const auto at = text.find(end, from);
    text.remove_prefix(at == std::string_view::npos ? text.size() : at + end.size());
  };
  while (!text.empty()) {
    if (text.starts_with("//") || text.starts_with('#')) {
      skip_past("\n", 1);
    } else if (text.starts_with("/*")) {
      skip_past("*/", 2);
    } else if (text.starts_with('"')) {
      skip_past("\"", 1);
    } else {
      const auto word = static_cast<std::size_t>(std::ranges::find_if_not(text, is_word_character) -
                                                 text.begin());
      const std::string_view token = text.substr(0, std::max<std::size_t>(word, 1));
      if (std::isspace(static_cast<unsigned char>(token[0])) == 0) tokens.push_back(token);
      text.remove_prefix(token.size());
    }
  }
  return tokens;
}

// The tokens before the body of the last function.
Tokens last_heading(const Tokens& tokens) {
  Tokens last;
  Tokens current;
  int depth = 0;
  for (const std::string_view token : tokens) {
    if (token == "{" && depth++ == 0 && std::ranges::count(current, "(") > 0) last = current;
    if (depth == 0) current.push_back(token);
    if (token == "}") depth = std::max(depth - 1, 0);
    if (depth == 0 && (token == "}" || token == ";")) current.clear();
  }
  return last;
}

std::vector<Tokens> split_parameters(std::span<const std::string_view> after_parenthesis) {
  std::vector<Tokens> parameters(1);
  int depth = 0;
  for (const std::string_view token : after_parenthesis) {
    if (token == ")" && depth-- == 0) break;
    if (token == "(") ++depth;
    if (token == "," && depth == 0) {
      parameters.emplace_back();
    } else {
      parameters.back().push_back(token);
    }
  }
  std::erase(parameters, Tokens());
  return parameters;
}

const char* loader_of(c10::ScalarType type) {
  // clang-format off
  switch (type) {
    case c10::kFloat: return "load<float>";
    case c10::kDouble: return "load<double>";
    case c10::kHalf: return "load_float16";
    case c10::kBFloat16: return "load_bfloat16";
    case c10::kLong: return "load<long long>";
    case c10::kInt: return "load<int>";
    case c10::kShort: return "load<short>";
    case c10::kChar: return "load<signed char>";
    case c10::kByte: case c10::kBool: return "load<unsigned char>";
    default: TORCH_CHECK_TYPE(false, "a predicate cannot take a tensor of dtype ", type);
  }
  // clang-format on
}

std::string keyword_argument(const ScalarValue& value, int index) {
  if (std::holds_alternative<double>(value)) return fmt::format("args.scalars[{}].real", index);
  return fmt::format("(args.scalars[{}].integer{})", index,
                     std::holds_alternative<bool>(value) ? " != 0" : "");
}

constexpr std::string_view kProgram = R"({prelude}{elementwise}
#line 1 "predicate"
{text}
#line 1 "the call of {name}"
namespace torchblame::abi {{
struct UsersTest {{
  static constexpr int kOperands = {operands};
  __device__ static bool holds(const char* const* at, const PredicateArgs& args) {{
    using T = {type};
    return ::{name}{instance}({arguments});
  }}
}};
#ifdef TORCHBLAME_ON_HOST
extern "C" void torchblame_predicate(const PredicateArgs* args, Record* record) {{
  const Tally found = tally<UsersTest>(*args, 0, 1);
  record->count = found.count;
  record->first = found.first;
  read_operands<UsersTest::kOperands>(*args, found.first, record->values);
}}
#else
extern "C" __global__ void torchblame_predicate(const PredicateArgs args) {{
  run_check<UsersTest>(args);
}}
#endif
}}
)";

}  // namespace

PredicateSource::PredicateSource(std::string text, std::vector<Keyword> defaults)
    : text_(std::move(text)), defaults_(std::move(defaults)) {
  TORCH_CHECK_VALUE(text_.size() <= kMaxSourceBytes,
                    "a predicate's source may have at most 64 KiB");
  TORCH_CHECK_VALUE(defaults_.size() <= abi::kMaxScalars,
                    "a predicate may have at most 16 keywords");
  const Tokens heading = last_heading(tokenize(text_));
  const auto opening = std::ranges::find(heading, "(");
  TORCH_CHECK_VALUE(
      opening != heading.end() && opening != heading.begin() && is_word_character(opening[-1][0]),
      "a predicate's source must define a function, such as: template <typename T> "
      "bool positive(T x) { return x > 0; }");
  name_ = opening[-1];
  is_template_ = heading.size() > 3 && heading[0] == "template";
  for (const Tokens& tokens : split_parameters({opening + 1, heading.end()})) {
    const auto end = std::ranges::find(tokens, "=");
    const std::string name(end == tokens.begin() ? "" : end[-1]);
    const auto keyword = std::ranges::find(defaults_, name, &Keyword::first);
    parameters_.push_back(
        {name, is_template_ && std::ranges::count(tokens, heading[3]) > 0,
         keyword == defaults_.end() ? -1 : static_cast<int>(keyword - defaults_.begin())});
    if (keyword != defaults_.end()) continue;
    tensor_names_.push_back(name);
    if (end == tokens.end()) required_tensors_ = tensor_names_.size();
  }
  for (const auto& [keyword, value] : defaults_) {
    TORCH_CHECK_VALUE(std::ranges::count(parameters_, keyword, &Parameter::name) > 0, name_,
                      " has no parameter named '", keyword, "'");
  }
}

// Wide enough for every operand, and for the keywords that have the template's type.
const char* PredicateSource::computing_type(c10::ScalarType promoted) const {
  if (c10::isFloatingType(promoted)) return promoted == c10::kDouble ? "double" : "float";
  std::size_t widest = promoted == c10::kBool ? 0 : 1;
  for (const Parameter& parameter : parameters_) {
    if (parameter.keyword < 0 || !parameter.has_template_type) continue;
    widest =
        std::max(widest, defaults_[static_cast<std::size_t>(parameter.keyword)].second.index());
  }
  return std::array{"bool", "int64_t", "double"}.at(widest);
}

std::string PredicateSource::program(std::span<const c10::ScalarType> types,
                                     c10::ScalarType promoted) const {
  std::vector<std::string> arguments;
  std::size_t operand = 0;
  for (const Parameter& parameter : parameters_) {
    if (parameter.keyword >= 0) {
      arguments.push_back(keyword_argument(
          defaults_[static_cast<std::size_t>(parameter.keyword)].second, parameter.keyword));
    } else if (operand < types.size()) {
      arguments.push_back(
          fmt::format("static_cast<T>({}(at[{}]))", loader_of(types[operand]), operand));
      ++operand;
    } else {
      break;
    }
  }
  return fmt::format(
      kProgram, fmt::arg("prelude", kPredicatePrelude), fmt::arg("elementwise", kElementwiseSource),
      fmt::arg("text", text_), fmt::arg("name", name_), fmt::arg("operands", types.size()),
      fmt::arg("type", computing_type(promoted)), fmt::arg("instance", is_template_ ? "<T>" : ""),
      fmt::arg("arguments", fmt::format("{}", fmt::join(arguments, ", "))));
}

std::string PredicateSource::listing() const {
  std::string listing;
  std::istringstream lines(text_);
  int number = 0;
  for (std::string line; std::getline(lines, line);) {
    if (line.ends_with('\r')) line.pop_back();
    listing += fmt::format("{:4} | {}\n", ++number, printable(line));
  }
  return listing;
}

}  // namespace torchblame::detail
