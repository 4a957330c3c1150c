#include "exceptions/wording/birth_text.h"

#include <fmt/format.h>

#include <algorithm>

#include "exceptions/wording/call_text.h"
#include "exceptions/wording/cause_text.h"
#include "exceptions/wording/compiled_text.h"
#include "exceptions/wording/tensor_text.h"

namespace torchblame::detail {
namespace {

// The result is empty where the help of the cause is as good.
std::string underflow_help(const Birth& birth) {
  const OpSite& rounding = birth.underflow->site;
  if (rounding.family == Family::Copy)
    return "keep these values in float32, or use bfloat16, whose range is the same";
  const bool takes_log = birth.cause == Cause::LogOfZero || birth.cause == Cause::GradientOfLog;
  if (birth.site.is_inner || rounding.is_inner || !rounding.called.library.empty()) return {};
  if (birth.underflow->is_at_one) {
    if (!takes_log || rounding.op != "sigmoid") return {};
    return "use logsigmoid(-x) in place of log(1 - sigmoid(x)), or give x to "
           "binary_cross_entropy_with_logits";
  }
  if (rounding.family == Family::Exp)
    return takes_log ? "use logsumexp, or the exponent itself, in place of the log of exp"
                     : "subtract the maximum before exp, as softmax does";
  if (!takes_log || rounding.op == "softplus") return {};
  return rounding.op == "sigmoid" ? "use logsigmoid in place of the log of sigmoid"
                                  : "use log_softmax in place of the log of softmax";
}

void word_computed(Draft& draft, const Birth& birth) {
  // An overflow goes both ways, unless the other sign is a mask's.
  const bool both_signs = birth.kind != kNaN && birth.facts.result.census &&
                          std::ranges::all_of(birth.facts.operands, [](const TensorFacts& operand) {
                            return operand.census && operand.census->kinds() == 0;
                          });
  // Some values of the kind may only have been passed on.
  const bool is_mixed = std::ranges::any_of(birth.facts.operands, [&](const TensorFacts& operand) {
    return operand.census && operand.census->count(birth.kind) > 0;
  });
  draft.label = damage_text(birth.facts.result, both_signs ? kInfs : birth.kind,
                            is_mixed ? "came out as" : "became");
  if (!birth.site.called.is_derivative && !speaks_for_function(birth.site))
    draft.label = "on the way to its result, " + draft.label;
  // The tensor may as well be an input, a buffer or something that is saved for backward.
  if (birth.compiled == Compiled::Fused)
    draft.label = "in a tensor that the compiled graph wrote, " + draft.label;
  if (birth.underflow && birth.site.called.library.empty()) {
    if (std::string help = underflow_help(birth); !help.empty())
      draft.help.push_back(std::move(help));
  }
  if (birth.cause && draft.help.empty()) draft.help.push_back(cause_text(*birth.cause, birth).help);
  // The inputs of a whole graph say nothing about one op in it.
  if (birth.compiled != Compiled::Fused) draft.facts = operand_lines(birth.facts, birth.site);
}

void word_arrival(Draft& draft, const Birth& birth) {
  const TensorFacts& holder = birth.facts.result;
  draft.label = damage_text(holder, birth.kind, "arrived as");
  draft.facts.push_back(fmt::format(
      "{}: {}", holder.name ? name_text(holder) : "the tensor that held it", tensor_text(holder)));
  if (birth.way == BirthWay::Outside && birth.has_left_worker) {
    draft.notes.emplace_back(
        "The value was in the batch as that came from a DataLoader worker, where no op was seen to "
        "compute it.");
  } else if (birth.way == BirthWay::Outside) {
    draft.notes.emplace_back(
        "No watched op made this value, and it first spread on this line. It was loaded, computed "
        "outside torch or before watching began, or never initialised.");
  } else {
    draft.help.emplace_back("run this under torchblame.detect_anomaly() to find where it was born");
  }
}

std::string candidates_phrase(const Candidates& candidates) {
  if (candidates.lines > 1)
    return fmt::format("a line that is not known for certain: there are {} candidates",
                       candidates.lines);
  return candidates.is_complete ? "one of the ops of this line"
                                : "a line that is not known for certain";
}

void word_candidates(Draft& draft, const Birth& birth) {
  const Candidates& candidates = birth.candidates.value();
  const bool is_line_certain = candidates.lines == 1 && candidates.is_complete;
  draft.label = is_line_certain ? "the value was born on this line"
                                : "the likeliest candidate: " + site_text(birth.site);
  if (birth.second_run == SecondRunEnd::TooOften) return;
  draft.notes.emplace_back(
      "The results that would tell more were not scanned as they were made, and could not be "
      "computed again.");
  if (candidates.unlisted > 0)
    draft.notes.push_back(fmt::format("{} of the candidates are not listed.", candidates.unlisted));
  if (!candidates.is_complete) {
    draft.notes.emplace_back(
        "The value may also have come from an earlier step, or from outside torch.");
  }
  if (birth.compiled != Compiled::No && birth.second_run != SecondRunEnd::Freed) return;
  draft.help.emplace_back(
      "run again with --scan every_op (scan=\"every_op\") to read each result as it is made");
}

}  // namespace

std::string underflow_label(const Underflow& underflow) {
  if (underflow.site.family == Family::Copy)
    return fmt::format("this cast to {} rounded a small value to 0", underflow.dtype);
  if (underflow.is_at_one)
    return fmt::format("the 0 is 1 minus the result of {} here, which {} has rounded to 1",
                       function_text(underflow.site), underflow.dtype);
  return fmt::format("the 0 comes from {} here, which gives 0 for a result too small for {}",
                     function_text(underflow.site), underflow.dtype);
}

std::string birth_phrase(const Birth& birth) {
  const std::string kind = kinds_text(birth.kind);
  switch (birth.way) {
    case BirthWay::Computed:
      return birth.cause ? cause_text(*birth.cause, birth).phrase : site_text(birth.site);
    case BirthWay::Literal:
      return fmt::format(
          "a {} that {} put there", kind,
          birth.site.called.library.empty() ? "this line" : birth.site.called.library);
    case BirthWay::Uninitialised:
      return "memory that was never initialised";
    case BirthWay::Outside:
      if (!birth.facts.result.name) return fmt::format("a {} that arrived from outside", kind);
      return fmt::format("a {} that arrived in {}", kind, name_or(birth.facts.result.name, ""));
    case BirthWay::Unwatched:
      return "a value that was made while no op was watched";
    case BirthWay::Received:
      return "another rank: it arrived through a collective, " + birth.site.op;
    case BirthWay::FunctionBackward:
      return birth.site.node;
    case BirthWay::Candidate:
      return candidates_phrase(birth.candidates.value());
    case BirthWay::UntracedDevice:
      return "a line that is not known";
    case BirthWay::CapturedGraph:
      return "the replay of a CUDA graph";
    case BirthWay::BeforeCompiledCheck:
      break;
  }
  return "compiled code";
}

void word_birth(Draft& draft, const Diagnosis& diagnosis) {
  const Birth& birth = diagnosis.evidence.birth.value();
  switch (birth.way) {
    case BirthWay::Computed:
      word_computed(draft, birth);
      break;
    case BirthWay::Literal:
      draft.label = fmt::format("{} was written here", kinds_text(birth.kind));
      break;
    case BirthWay::Uninitialised:
      draft.label = function_text(birth.site) + " leaves its memory uninitialised";
      draft.notes.emplace_back(
          "Under use_deterministic_algorithms, torch fills such memory with NaN.");
      if (birth.site.called.library.empty())
        draft.help.emplace_back(
            "give the tensor values before it is used, with torch.nn.init or torch.zeros");
      break;
    case BirthWay::Outside:
    case BirthWay::Unwatched:
      word_arrival(draft, birth);
      break;
    case BirthWay::Received:
      return;
    case BirthWay::FunctionBackward:
      draft.label =
          "in its gradient, " + damage_text(birth.facts.result, birth.kind, "came back as");
      break;
    case BirthWay::BeforeCompiledCheck:
      draft.label = "the value was born before this check";
      break;
    case BirthWay::Candidate:
      word_candidates(draft, birth);
      break;
    case BirthWay::UntracedDevice:
      draft.notes.push_back(
          fmt::format("torchblame cannot scan the results of ops on {} here, so it finds harm "
                      "there but not where that began.",
                      birth.facts.result.device));
      draft.help.emplace_back("run the same step on the CPU to find the line");
      break;
    case BirthWay::CapturedGraph:
      draft.notes.emplace_back(
          "A replay runs no op that can be watched, so the value may also have been in the graph's "
          "inputs.");
      draft.help.emplace_back("run the step without the graph to find the line");
      break;
  }
  if (birth.unwritten) {
    draft.help = {
        "to_empty() leaves whatever the memory held; give each parameter and buffer its values "
        "afterwards, with reset_parameters() or load_state_dict()"};
  }
  if (diagnosis.evidence.lacks_forward_trace) word_missing_trace(draft);
  if (birth.in_worker) draft.notes.emplace_back("This line ran in a DataLoader worker.");
  if (birth.in_unselected_branch && birth.site.called.library.empty() && !birth.site.is_inner) {
    draft.help = {
        "where() and masks hide a bad value from the result but not from the gradient, as "
        "0 * inf is NaN; make the input safe first, as in f(torch.where(ok, x, 1.0))"};
  }
  word_compiled(draft, birth);
}

}  // namespace torchblame::detail
