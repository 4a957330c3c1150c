#include "exceptions/wording/error_text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "exceptions/report/text.h"
#include "exceptions/wording/birth_text.h"
#include "exceptions/wording/call_text.h"
#include "exceptions/wording/growth_text.h"
#include "exceptions/wording/offender_text.h"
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

std::string mismatch_text(const Mismatch& mismatch, const FailedOp& failed) {
  const TensorFacts& a = failed.facts.operands.at(mismatch.left);
  const TensorFacts& b = failed.facts.operands.at(mismatch.right);
  const std::string left = argument_text(a.argument, failed.site, failed.facts);
  const std::string right = argument_text(b.argument, failed.site, failed.facts);
  switch (mismatch.in) {
    case Mismatch::In::Device:
      return fmt::format("{} is on {}, but {} is on {}", left, a.device, right, b.device);
    case Mismatch::In::Dtype:
      return fmt::format("{} is {}, but {} is {}", left, a.dtype, right, b.dtype);
    case Mismatch::In::Size:
      break;
  }
  return fmt::format("{} {} has {} in dimension {}, but {} {} needs {}", left, list_text(a.shape),
                     a.shape.at(static_cast<std::size_t>(mismatch.dim)), mismatch.dim, right,
                     list_text(b.shape), mismatch.needs);
}

void word_failed_op(Draft& draft, const Evidence& evidence) {
  const FailedOp& failed = evidence.failed_op.value();
  const bool is_about_rank =
      !evidence.offenders.empty() && evidence.offenders[0].property == Property::Rank;
  if (failed.bad_index) {
    draft.label = bad_index_text(*failed.bad_index);
  } else if (failed.mismatch && !is_about_rank) {
    draft.label = mismatch_text(*failed.mismatch, failed);
  } else {
    draft.label = offence_text(evidence);
  }
  draft.facts = operand_lines(failed.facts, failed.site);
}

const char* refusal_help(Refusal refusal) {
  switch (refusal) {
    case Refusal::NotPositiveDefinite:
      return "the matrix is not positive definite; if only rounding or a repeated row keeps it "
             "from that, add a small number to its diagonal, as in A + 1e-4 * torch.eye(n)";
    case Refusal::FunctionsGradient:
      return "look at the return of this Function's backward: it needs one gradient for each "
             "argument of forward, in that order and with that argument's shape";
    case Refusal::Singular:
      return "the matrix is singular; add a small number to its diagonal, or use pinv or lstsq";
    case Refusal::HalfGradients:
      return "GradScaler needs float32 weights; leave those that are trained in float32, and let "
             "autocast do the casting";
    case Refusal::NoGradients:
      break;
  }
  return "no parameter of this optimizer has a gradient; check that it holds those of the model "
         "that ran, and that zero_grad() does not come between backward() and step()";
}

void word_setting(Draft& draft, const BadSetting& setting) {
  draft.label = fmt::format("{} is {}, of type {}", setting.name, setting.value, setting.type);
  draft.notes.push_back(fmt::format("Where {} was set is not known.", setting.name));
  if (setting.type == "complex") {
    draft.help.emplace_back(
        "in Python a negative number to a fractional power is complex; see that a schedule does "
        "not run past its last step");
  } else if (setting.type == "str") {
    draft.help.emplace_back(
        "convert it with float(); PyYAML reads 1e-3 as a string, and 1.0e-3 as a number");
  }
}

void word_wrapped_keys(Draft& draft, const WrappedKeys& keys) {
  draft.label = fmt::format("the keys of the {} would match without \"{}.\"",
                            keys.is_in_saved ? "checkpoint" : "model", keys.part);
  if (keys.part == "module" || keys.part == "_orig_mod") {
    draft.notes.push_back(fmt::format(
        "{} adds that to the keys of the model that it wraps.",
        keys.part == "module" ? "DataParallel or DistributedDataParallel" : "torch.compile"));
  }
  draft.help.push_back(
      keys.is_in_saved
          ? fmt::format(
                "take \"{0}.\" out of the saved keys, or save the model that is inside .{0}",
                keys.part)
          : fmt::format("load into the model that is inside .{}, or before you wrap it",
                        keys.part));
}

void word_empty_loader(Draft& draft, const EmptyLoader& loader) {
  std::string why = "its dataset has " + counted(loader.samples, "sample");
  if (loader.drawn != loader.samples) why += fmt::format(", of which it draws {}", loader.drawn);
  const bool is_dropped = loader.drawn > 0 && loader.drops_last && loader.batch_size;
  if (is_dropped) why += fmt::format(", with batch_size={} and drop_last=True", *loader.batch_size);
  draft.label =
      fmt::format("{} has no batches: {}", loader.name.empty() ? "the loader" : loader.name, why);
  if (is_dropped) {
    draft.help.emplace_back(
        "drop_last=True drops a batch that is not full; turn it off, or lower batch_size");
  } else {
    draft.help.emplace_back(
        loader.samples == 0
            ? "look at the path, the filter or the split that the dataset is made from"
            : "look at the sampler of this loader");
  }
}

// These hold whatever the exception is about.
void word_circumstances(Draft& draft, const Diagnosis& diagnosis) {
  const Evidence& evidence = diagnosis.evidence;
  const ErrorFacts& error = evidence.error.value();
  if (error.bad_setting) word_setting(draft, *error.bad_setting);
  if (error.wrapped_keys) word_wrapped_keys(draft, *error.wrapped_keys);
  if (!evidence.birth) {
    if (error.empty_loader) word_empty_loader(draft, *error.empty_loader);
    word_offenders(draft, evidence);
    const bool is_of_setup =
        error.refusal == Refusal::HalfGradients || error.refusal == Refusal::NoGradients;
    if (error.refusal && (is_of_setup || evidence.called.library.empty()))
      draft.help = {refusal_help(*error.refusal)};
  }
  word_samples(draft, diagnosis);
  if (error.moment) draft.notes.push_back(fmt::format("Raised {}.", moment_text(*error.moment)));
  word_growth(draft, evidence);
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
    draft.message = "another rank has stopped, so the cause lies there";
  } else if (error.has_timed_out) {
    draft.message = "a wait for other ranks has timed out, and its line may be innocent";
  } else if (evidence.birth) {
    draft.message = fmt::format("{}{} a {} from {}", error.type,
                                error.is_torchs ? ": torch rejected" : " in code that was given",
                                kinds_text(error.rejected), birth_phrase(*evidence.birth));
    word_birth(draft, diagnosis);
  } else {
    draft.message = error.type;
    if (evidence.failed_op) {
      word_failed_op(draft, evidence);
      if (const std::string function = function_text(evidence.failed_op->site); !function.empty())
        draft.message += " from " + function;
    }
    if (!evidence.failed_op) draft.label = offence_text(evidence);
    if (const auto& module = diagnosis.blame.module; module && !module->empty())
      draft.message += " in " + module_text(*module);
  }
  draft.message += position_text(diagnosis.blame);
  if (!error.peer_has_stopped && !error.has_timed_out) word_circumstances(draft, diagnosis);
}

void word_backward_error(Draft& draft, const Diagnosis& diagnosis) {
  const Evidence& evidence = diagnosis.evidence;
  const ErrorFacts& error = evidence.error.value();
  if (evidence.failed_op) word_failed_op(draft, evidence);
  draft.message =
      fmt::format("{} in the backward pass{}{}", error.type,
                  error.node.empty() ? "" : ", in " + error.node, position_text(diagnosis.blame));
  if (draft.label.empty() && !error.node.empty() && !error.is_in_programs_code) {
    draft.label = fmt::format("{} was made here", error.node);
  }
  if (evidence.lacks_forward_trace) word_missing_trace(draft);
  word_circumstances(draft, diagnosis);
}

std::string bad_index_text(const BadIndex& index) {
  const IndexLimit& limit = index.limit;
  return fmt::format("{}{} is {}, but {} (valid: {} .. {})", limit.argument,
                     index.position.empty() ? "" : list_text(index.position), index.value,
                     limit_text(limit), limit.low, limit.size - 1);
}

void word_module_calls(Draft& draft, const Diagnosis& diagnosis) {
  const auto& native = diagnosis.evidence.native_calls;
  const auto is_torchs = [](const ModuleCall& call) {
    return path_in_package(call.file).value_or("").starts_with("torch/");
  };
  if (native && !native->empty()) {
    draft.notes.push_back(fmt::format("modules: {}", fmt::join(*native, " > ")));
  } else if (diagnosis.modules && !std::ranges::all_of(*diagnosis.modules, is_torchs)) {
    word_module_stack(draft, *diagnosis.modules);
  }
  const auto& call = diagnosis.evidence.failed_call;
  const auto& failed = diagnosis.evidence.failed_op;
  // The operands of a plain layer of torch's have been listed already.
  const bool are_listed =
      failed && !failed->facts.operands.empty() && speaks_for_function(failed->site);
  if (!call || (are_listed && diagnosis.modules && !diagnosis.modules->empty() &&
                is_torchs(diagnosis.modules->back())))
    return;
  draft.notes.push_back(fmt::format("inputs of {}: {}{}", call->module_class,
                                    fmt::join(call->inputs, ", "),
                                    call->inputs.empty() ? "none" : ""));
  if (!call->parameters.empty() && !are_listed) {
    draft.notes.push_back(
        fmt::format("parameters of {}: {}", call->module_class, fmt::join(call->parameters, ", ")));
  }
}

}  // namespace torchblame::detail
