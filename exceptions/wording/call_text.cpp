#include "exceptions/wording/call_text.h"

#include <fmt/format.h>

#include "exceptions/report/text.h"
#include "exceptions/wording/tensor_text.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxOperandLines = 6;

// torch writes these derivatives as one op whose first operand is the gradient.
bool is_incoming_gradient(std::string_view argument, const OpSite& site) {
  if (is_one_of(argument, {"grad", "grad_out", "grad_output"})) return true;
  if (!site.called.is_derivative || argument != "self") return false;
  if (site.family == Family::Divide)
    return is_one_of(site.forward_op, {"sqrt", "log", "log2", "log10", "log1p"});
  return site.family == Family::Multiply && is_one_of(site.forward_op, {"mul", "exp"});
}

bool is_linear_layer(const OpSite& site) {
  return site.called.function == "linear" && !site.called.is_derivative &&
         site.family == Family::MatrixProduct;
}

const char* in_matrix_product(std::string_view argument, const OpSite& site, const OpFacts& facts) {
  const bool is_added = argument == "self" && facts.operands.size() > 2;
  if (is_added) return is_linear_layer(site) ? "bias" : "input";
  if (is_one_of(argument, {"self", "mat", "mat1", "batch1"}))
    return is_linear_layer(site) ? "input" : "left operand";
  return is_linear_layer(site) ? "weight" : "right operand";
}

const char* in_family(std::string_view argument, const OpSite& site, const OpFacts& facts) {
  const bool is_self = argument == "self";
  const bool is_other = argument == "other";
  switch (site.family) {
    case Family::Divide:
    case Family::Remainder:
      return is_self ? "numerator" : "divisor";
    case Family::DivideAndAdd:
      return is_self ? "input" : (argument == "tensor1" ? "numerator" : "divisor");
    case Family::Reciprocal:
      return site.called.function == "reciprocal" ? nullptr : "divisor";
    case Family::Power:
      return is_self ? "base" : nullptr;
    case Family::MatrixProduct:
      return in_matrix_product(argument, site, facts);
    case Family::Where:
      return is_self ? "value if true" : (is_other ? "value if false" : nullptr);
    case Family::Copy:
      return is_self ? "destination" : "source";
    default:
      if (facts.operand("other") == nullptr) return nullptr;
      return is_self ? "left operand" : (is_other ? "right operand" : nullptr);
  }
}

std::string operand_title(const std::string& argument, const std::string& name) {
  if (name.empty() || name == argument) return argument;
  const bool has_role =
      name.starts_with(argument + " ") || name.starts_with("optimizer " + argument);
  return has_role ? name : fmt::format("{} ({})", argument, name);
}

// TorchScript has one node for a whole graph, whose name says nothing.
std::string node_text(const OpSite& site) {
  return contains(site.node, "torch::jit::") ? "TorchScript" : site.node;
}

// Says what the function has made of its argument before it gave that to the op.
std::string detour_text(const TensorFacts& operand, const std::string& argument,
                        const OpSite& site) {
  if (is_linear_layer(site) && argument == "weight" && operand.viewing == Viewing::Transposed)
    return "transposed";
  if (site.called.is_derivative)
    return site.forward_op == "sqrt" && argument == "divisor" ? "twice the root" : "";
  const bool is_of_logits = site.called.function == "cross_entropy" && site.is_inner;
  return is_of_logits && site.family == Family::ClassLoss && operand.argument == "self"
             ? "after log_softmax"
             : "";
}

}  // namespace

bool speaks_for_function(const OpSite& site) {
  const std::string& function = site.called.function;
  return !site.is_inner || is_linear_layer(site) || function == "matmul" ||
         contains(site.op, function) || site.family == Family::Convolution ||
         site.family == Family::ClassLoss || site.family == Family::Copy;
}

std::string function_text(const OpSite& site) {
  if (!site.called.function.empty()) return site.called.function;
  return site.called.is_derivative && !site.forward_op.empty() ? site.forward_op : site.op;
}

std::string site_text(const OpSite& site) {
  if (!site.called.is_derivative || site.node.empty()) return function_text(site);
  if (site.family == Family::CompiledGraph) return "the backward pass of compiled code";
  if (site.called.function.empty() && site.forward_op.empty())
    return fmt::format("{} in {}", site.op, node_text(site));
  return "the gradient of " + function_text(site);
}

std::string argument_text(const std::string& argument, const OpSite& site, const OpFacts& facts) {
  if (is_incoming_gradient(argument, site)) return "incoming gradient";
  if (const char* word = in_family(argument, site, facts)) return word;
  if (argument == "self") return "input";
  return argument == "src" ? "source" : argument;
}

std::vector<std::string> operand_lines(const OpFacts& facts, const OpSite& site) {
  std::vector<std::string> lines;
  if (site.called.is_derivative && !site.node.empty()) {
    lines.push_back(fmt::format("in the backward pass, {} ran {} on:", node_text(site), site.op));
  } else if (!speaks_for_function(site)) {
    lines.push_back(fmt::format("inside {}, torch ran {} on:", site.called.function, site.op));
  }
  if (facts.operands.empty()) return {};
  for (const TensorFacts& operand : facts.operands) {
    if (&operand == facts.operands.data() + kMaxOperandLines) {
      lines.push_back(fmt::format("and {} more", facts.operands.size() - kMaxOperandLines));
      break;
    }
    const std::string argument = argument_text(operand.argument, site, facts);
    const std::string name =
        operand.name ? name_text(operand) : detour_text(operand, argument, site);
    const bool shows_witness = operand.witness && !operand.is_number &&
                               (!operand.census || operand.census->min != operand.census->max ||
                                operand.census->kinds() != 0);
    lines.push_back(fmt::format(
        "{}: {}{}", operand_title(argument, name), tensor_text(operand),
        shows_witness ? "; " + number_text(*operand.witness) + " at the first bad value" : ""));
  }
  return lines;
}

}  // namespace torchblame::detail
