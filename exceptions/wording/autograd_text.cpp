#include "exceptions/wording/autograd_text.h"

#include <fmt/format.h>

#include "exceptions/wording/tensor_text.h"

namespace torchblame::detail {
namespace {

constexpr std::string_view kNeedsWatchedOps =
    "run this under torchblame.detect_anomaly(), with check_nan=True, to find that line";

void word_write(Draft& draft, const Overwrite& write, const Diagnosis& diagnosis) {
  if (write.tensor) {
    draft.facts.push_back(fmt::format("{}: {}", name_or(write.tensor->name, "the tensor"),
                                      tensor_text(*write.tensor)));
  }
  if (write.op) {
    draft.label = fmt::format("{} overwrote it here", *write.op);
    draft.message += " by " + *write.op;
    draft.help.emplace_back(
        diagnosis.phase == Phase::Optimizer
            ? "call every backward() before this step(), or run the forward pass again after it"
            : "use the out-of-place form of this op, or clone() the tensor before writing to it");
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
  switch (cut.kind) {
    case CutKind::Detach:
      return {"detach() cut the graph here", "detach only what you log or use as a target"};
    case CutKind::Data:
      return {"this uses a tensor's .data, which has no graph", "use the tensor itself"};
    case CutKind::Item:
      return {"the value became a Python number here",
              "keep it a tensor; torch.stack joins scalars and keeps their graphs"};
    case CutKind::Discrete:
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
  draft.help.emplace_back(
      "add the losses and call backward() once; detach() or recompute what is kept from an "
      "earlier step; or pass retain_graph=True to the earlier call");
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
    draft.message += ": nothing in it was trainable";
    draft.notes.emplace_back("No watched op on the way to it had an operand with requires_grad.");
    draft.help.emplace_back(
        "check that some parameters have requires_grad=True, and that no value went through NumPy "
        "or Python on the way");
  } else {
    const CutText text = text_of(cuts[0]);
    draft.message += ": " + (cuts[0].has_line ? "it was cut on the way" : text.label);
    if (cuts[0].has_line) draft.label = text.label;
    draft.help.push_back(text.help);
  }
  draft.message += position_text(diagnosis.blame);
}

std::string cut_label(const CutFacts& cut) {
  return text_of(cut).label;
}

}  // namespace torchblame::detail
