#include "exceptions/wording/autograd_text.h"

#include <fmt/format.h>

#include "exceptions/report/text.h"
#include "exceptions/wording/tensor_text.h"

namespace torchblame::detail {
namespace {

constexpr std::string_view kNeedsWatchedOps =
    "run this under torchblame.detect_anomaly(), with check_nan=True, to find that line";

std::string overwrite_help(const Overwrite& write, const Diagnosis& diagnosis) {
  const Called& called = diagnosis.evidence.called;
  if (diagnosis.phase == Phase::Optimizer)
    return "run the forward pass again after this step(), or, if both losses are to train these "
           "weights, call every backward() before it";
  if (!called.library.empty())
    return fmt::format(
        "this line belongs to {}; if the tensor is one that you pass in, pass a clone()",
        called.library);
  if (is_one_of(called.function,
                {"relu", "leaky_relu", "elu", "silu", "hardtanh", "relu6", "dropout"}))
    return "pass inplace=False, or clone() the tensor first";
  // An op that is not in place would leave the module's own tensor as it is.
  if (const auto& tensor = write.tensor;
      tensor &&
      (tensor->is_parameter || (tensor->name && tensor->name->role == TensorRole::Buffer)))
    return "make this write after backward(), or let the line that saved the tensor use a clone() "
           "of it";
  return "use the out-of-place form of this op, or clone() the tensor before writing to it";
}

void word_write(Draft& draft, const Overwrite& write, const Diagnosis& diagnosis) {
  if (write.tensor) {
    draft.facts.push_back(fmt::format("{}: {}",
                                      write.tensor->name ? name_text(*write.tensor) : "the tensor",
                                      tensor_text(*write.tensor)));
  }
  if (write.op) {
    const Called& called = diagnosis.evidence.called;
    const bool is_own_op = called.function.empty() || write.op->starts_with(called.function);
    const std::string writer = is_own_op ? *write.op : called.function;
    draft.label = fmt::format("{} overwrote it here", writer);
    draft.message += " by " + writer;
    draft.help.push_back(overwrite_help(write, diagnosis));
  } else if (diagnosis.evidence.ops_were_watched) {
    draft.notes.emplace_back(
        "The write was not seen: no watched op made it, or it was too long ago.");
  } else {
    draft.help.emplace_back(kNeedsWatchedOps);
  }
}

struct CutText {
  std::string label;
  std::string help;
};

CutText text_of(const CutFacts& cut) {
  if (cut.is_guess) {
    return {"a value left the graph here, the last one before the loss was made from plain numbers",
            "NumPy and Python numbers have no graph; compute the loss with torch's ops"};
  }
  switch (cut.kind) {
    case CutKind::Detach:
      return {"detach() cut the graph here", "detach only what you log or use as a target"};
    case CutKind::Data:
      return {"this uses a tensor's .data, which has no graph", "use the tensor itself"};
    case CutKind::Item:
      return {"the value became a Python number here",
              "keep it a tensor; torch.stack joins scalars and keeps their graphs"};
    case CutKind::Discrete:
      if (is_one_of(cut.op, {"lt", "le", "gt", "ge", "eq", "ne"}))
        return {"a comparison gives booleans, which have no gradient",
                "compute the loss from the scores themselves"};
      return {fmt::format("{} gives integers or booleans, which have no gradient", cut.op),
              "compute the loss from the scores themselves"};
    case CutKind::Gradient:
      return {"this gradient was computed without a graph", "pass create_graph=True here"};
    case CutKind::NoGrad:
      break;
  }
  if (cut.in_checkpoint) {
    return {"reentrant checkpointing ran this without a graph, as no input needed one",
            "pass use_reentrant=False to checkpoint()"};
  }
  return {"this ran with gradients switched off",
          "move it out of torch.no_grad() or inference_mode(), or check set_grad_enabled()"};
}

void word_uncut(Draft& draft, const Diagnosis& diagnosis) {
  const Evidence& evidence = diagnosis.evidence;
  if (const auto& trainable = evidence.trainable;
      trainable && trainable->count == 0 && trainable->total > 0) {
    draft.message += fmt::format(": 0 of {} parameters require grad", trainable->total);
    if (diagnosis.blame.file) draft.label = "nothing that this is computed from requires grad";
    draft.help.emplace_back("call requires_grad_(True) on the parameters that are to be trained");
  } else if (evidence.is_loss_constant) {
    draft.message += ": it is a constant";
    draft.label = "it was made from this number, and from no weight";
    draft.help.emplace_back(
        "skip backward() and the step for such a batch, or return 0 * output.sum()");
  } else {
    draft.message += ": nothing in it was trainable";
    if (diagnosis.blame.file) draft.label = "nothing that this is computed from requires grad";
    draft.notes.emplace_back("No cut of a graph was seen on the way to it.");
    draft.help.emplace_back(
        "check that some parameters have requires_grad=True, and that no value went through NumPy "
        "or Python on the way");
  }
}

}  // namespace

void word_inplace(Draft& draft, const Diagnosis& diagnosis) {
  const Evidence& evidence = diagnosis.evidence;
  draft.message = "a tensor that backward needs was overwritten";
  if (evidence.overwrite) word_write(draft, *evidence.overwrite, diagnosis);
  draft.message += position_text(diagnosis.blame);
  if (evidence.lacks_forward_trace) word_missing_trace(draft);
}

void word_freed_graph(Draft& draft, const Diagnosis& diagnosis) {
  draft.message =
      "an earlier backward pass has freed this part of the graph" + position_text(diagnosis.blame);
  draft.help = {
      "if this result is kept from an earlier step, compute it again in each step, or detach() it "
      "if nothing is to learn through it",
      "if both calls belong to one step, add their losses and call backward() once, or pass "
      "retain_graph=True to the earlier call"};
  if (const std::string& node = diagnosis.evidence.error.value().node; !node.empty()) {
    draft.label = fmt::format("{} was made here, and needs what it saved", node);
  }
  if (diagnosis.evidence.lacks_forward_trace) word_missing_trace(draft);
}

void word_no_graph(Draft& draft, const Diagnosis& diagnosis) {
  const std::vector<CutFacts>& cuts = diagnosis.evidence.cuts;
  draft.message = "the loss has no graph";
  if (!diagnosis.evidence.ops_were_watched) {
    draft.help.emplace_back(kNeedsWatchedOps);
  } else if (cuts.empty()) {
    word_uncut(draft, diagnosis);
  } else {
    const CutText text = text_of(cuts[0]);
    draft.message += ": " + (cuts[0].has_line ? "it was cut on the way" : text.label);
    if (cuts[0].has_line) draft.label = text.label;
    if (diagnosis.evidence.called.library.empty()) draft.help.push_back(text.help);
  }
  draft.message += position_text(diagnosis.blame);
}

std::string cut_label(const CutFacts& cut) {
  return text_of(cut).label;
}

std::string cut_help(const CutFacts& cut) {
  return text_of(cut).help;
}

}  // namespace torchblame::detail
