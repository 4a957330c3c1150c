#include "exceptions/wording/error_text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "exceptions/text.h"
#include "exceptions/wording/birth_text.h"
#include "exceptions/wording/tensor_text.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxModuleCalls = 12;

std::string limit_text(const IndexLimit& limit) {
  switch (limit.of) {
    case IndexLimit::Of::EmbeddingRows:
      return "the embedding has " + counted(limit.size, "row");
    case IndexLimit::Of::Classes:
      return fmt::format("the input has {} classes", limit.size);
    case IndexLimit::Of::Elements:
      return "the input has " + counted(limit.size, "element");
    case IndexLimit::Of::Dimension:
      break;
  }
  return fmt::format("dimension {} of {} has size {}", limit.dim, list_text(limit.shape),
                     limit.size);
}

std::string mismatch_text(const Mismatch& mismatch, const OpFacts& facts) {
  const TensorFacts& a = facts.operands.at(mismatch.left);
  const TensorFacts& b = facts.operands.at(mismatch.right);
  switch (mismatch.in) {
    case Mismatch::In::Device:
      return fmt::format("{} is on {}, but {} is on {}", a.argument, a.device, b.argument,
                         b.device);
    case Mismatch::In::Dtype:
      return fmt::format("{} is {}, but {} is {}", a.argument, a.dtype, b.argument, b.dtype);
    case Mismatch::In::Size:
      break;
  }
  return fmt::format("{} {} has {} in dimension {}, but {} {} needs {}", a.argument,
                     list_text(a.shape), a.shape.at(static_cast<std::size_t>(mismatch.dim)),
                     mismatch.dim, b.argument, list_text(b.shape), mismatch.needs);
}

void word_failed_op(Draft& draft, const FailedOp& failed) {
  if (failed.bad_index) {
    draft.label = bad_index_text(*failed.bad_index);
  } else if (failed.mismatch) {
    draft.label = mismatch_text(*failed.mismatch, failed.facts);
  }
  draft.facts = operand_lines(failed.facts);
}

void word_module_stack(Draft& draft, const std::vector<ModuleCall>& calls) {
  draft.notes.emplace_back("modules, outermost first:");
  for (std::size_t i = 0; i < calls.size(); ++i) {
    const auto& [name, module_class, file, line] = calls[i];
    if (i < kMaxModuleCalls / 2 || i + (kMaxModuleCalls / 2) >= calls.size()) {
      draft.notes.push_back(fmt::format(
          "  {}: {}, {}:{}", name == "" ? "(root)" : name.value_or("(unregistered)"), module_class,
          path_in_package(file).value_or(std::string_view(file).substr(file.rfind('/') + 1)),
          line));
    } else if (i == kMaxModuleCalls / 2) {
      draft.notes.push_back(fmt::format("  ({} more)", calls.size() - kMaxModuleCalls));
    }
  }
}

}  // namespace

void word_exception(Draft& draft, const Diagnosis& diagnosis) {
  const Evidence& evidence = diagnosis.evidence;
  const ErrorFacts& error = evidence.error.value();
  if (error.peer_has_stopped) {
    draft.message = "another rank has stopped, and its report has the cause";
  } else if (evidence.birth) {
    draft.message = fmt::format("{}: torch rejected a {} from {}", error.type,
                                kinds_text(error.rejected), birth_phrase(*evidence.birth));
    word_birth(draft, diagnosis);
  } else {
    draft.message = error.type;
    if (evidence.failed_op) {
      word_failed_op(draft, *evidence.failed_op);
      draft.message += " from " + evidence.failed_op->op;
    }
    if (const auto& module = diagnosis.blame.module; module && !module->empty())
      draft.message += " in " + *module;
  }
  draft.message += position_text(diagnosis.blame);
  word_samples(draft, diagnosis);
}

void word_backward_error(Draft& draft, const Diagnosis& diagnosis) {
  const Evidence& evidence = diagnosis.evidence;
  const ErrorFacts& error = evidence.error.value();
  if (evidence.failed_op) word_failed_op(draft, *evidence.failed_op);
  draft.message =
      fmt::format("{} in the backward pass{}{}", error.type,
                  error.node.empty() ? "" : ", in " + error.node, position_text(diagnosis.blame));
  if (draft.label.empty() && !error.node.empty() && !error.is_in_programs_code) {
    draft.label = fmt::format("{} was made here", error.node);
  }
  if (evidence.lacks_forward_trace) word_missing_trace(draft);
}

std::string bad_index_text(const BadIndex& index) {
  const IndexLimit& limit = index.limit;
  return fmt::format("{}{} is {}, but {} (valid: {} .. {})", limit.argument,
                     index.position.empty() ? "" : list_text(index.position), index.value,
                     limit_text(limit), limit.low, limit.size - 1);
}

void word_module_calls(Draft& draft, const Diagnosis& diagnosis) {
  const auto& native = diagnosis.evidence.native_calls;
  if ((native && native->empty()) || (diagnosis.modules && diagnosis.modules->empty())) {
    draft.notes.emplace_back("No module was being called.");
  } else if (native) {
    draft.notes.push_back(fmt::format("modules: {}", fmt::join(*native, " > ")));
  } else if (diagnosis.modules) {
    word_module_stack(draft, *diagnosis.modules);
  }
  const auto& call = diagnosis.evidence.failed_call;
  if (!call) return;
  draft.notes.push_back(fmt::format("inputs of {}: {}{}", call->module_class,
                                    fmt::join(call->inputs, ", "),
                                    call->inputs.empty() ? "none" : ""));
  if (!call->parameters.empty()) {
    draft.notes.push_back(
        fmt::format("parameters of {}: {}", call->module_class, fmt::join(call->parameters, ", ")));
  }
}

}  // namespace torchblame::detail
