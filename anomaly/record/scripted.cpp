#include "anomaly/record/scripted.h"

#include <torch/csrc/jit/runtime/interpreter.h>

#include <ranges>
#include <string_view>

namespace torchblame::detail {
namespace {

// torch writes each derivative as a `def backward` inside a function that is named after the op.
std::string op_around(std::string_view source, std::size_t position) {
  const std::size_t inner = source.rfind("def ", position);
  if (inner == std::string_view::npos || inner == 0 ||
      !source.substr(inner).starts_with("def backward("))
    return {};
  const std::size_t outer = source.rfind("def ", inner - 1);
  if (outer == std::string_view::npos) return {};
  std::string_view name = source.substr(outer + 4);
  name = name.substr(0, name.find('('));
  // Overloads are numbered, as in "pow_0".
  const std::size_t last = name.find_last_not_of("0123456789");
  return std::string(last != std::string_view::npos && name[last] == '_' ? name.substr(0, last)
                                                                         : name);
}

}  // namespace

std::string scripted_derivative() {
  const auto calls = torch::jit::currentCallstack();
  for (const auto& call : calls | std::views::reverse) {
    if (!call.range.source()) continue;
    std::string op = op_around(call.range.source()->text_str().str(), call.range.start());
    if (!op.empty()) return op;
  }
  return {};
}

}  // namespace torchblame::detail
