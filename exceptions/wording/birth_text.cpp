#include "exceptions/wording/birth_text.h"

#include <fmt/format.h>

#include <algorithm>

#include "exceptions/wording/cause_text.h"
#include "exceptions/wording/tensor_text.h"

namespace torchblame::detail {
namespace {

void word_computed(Draft& draft, const Birth& birth) {
  // An overflow goes both ways, unless the other sign is a mask's.
  const bool both_signs = birth.kind != kNaN && birth.facts.result.census &&
                          std::ranges::all_of(birth.facts.operands, [](const TensorFacts& operand) {
                            return operand.census && operand.census->kinds() == 0;
                          });
  draft.label = damage_text(birth.facts.result, both_signs ? kInfs : birth.kind, "became");
  if (birth.cause) draft.help.push_back(cause_text(*birth.cause, birth).help);
  // The inputs of a whole graph say nothing about one op in it.
  if (birth.compiled == Compiled::Fused) return;
  if (!birth.site.node.empty())
    draft.facts.push_back("in the backward pass: " + site_text(birth.site));
  std::ranges::move(operand_lines(birth.facts), std::back_inserter(draft.facts));
}

void word_arrival(Draft& draft, const Birth& birth) {
  const TensorFacts& holder = birth.facts.result;
  draft.label = damage_text(holder, birth.kind, "arrived as");
  draft.facts.push_back(
      fmt::format("{}: {}", name_or(holder.name, holder.argument), tensor_text(holder)));
  if (birth.way == BirthWay::Outside) {
    draft.notes.emplace_back(
        "No watched op made this value, and this is the first line that used it: it was loaded, "
        "or computed outside torch or before watching began.");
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
  draft.notes.emplace_back(
      "The results that would tell more were not scanned as they were made, and could not be "
      "computed again.");
  if (candidates.unlisted > 0)
    draft.notes.push_back(fmt::format("{} of the candidates are not listed.", candidates.unlisted));
  if (!candidates.is_complete) {
    draft.notes.emplace_back(
        "The value may also have come from an earlier step, or from outside torch.");
  }
  draft.help.emplace_back(
      "run again with --scan every_op (scan=\"every_op\") to read each result as it is made");
}

}  // namespace

std::string site_text(const OpSite& site) {
  return site.node.empty() ? site.op : fmt::format("{} in {}", site.op, site.node);
}

std::string birth_phrase(const Birth& birth) {
  const std::string kind = kinds_text(birth.kind);
  switch (birth.way) {
    case BirthWay::Computed:
      return birth.cause ? cause_text(*birth.cause, birth).phrase : site_text(birth.site);
    case BirthWay::Literal:
      return fmt::format("a {} that the program put there", kind);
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
  if (birth.compiled != Compiled::No) {
    draft.help.emplace_back(
        "fused kernels hide their ops; put @torchblame.replay on the step to get the exact line");
  }
  if (diagnosis.evidence.lacks_forward_trace) word_missing_trace(draft);
  if (birth.in_worker) draft.notes.emplace_back("This line ran in a DataLoader worker.");
  if (birth.in_unselected_branch) {
    draft.help = {
        "where() and masks hide a bad value from the result but not from the gradient, as "
        "0 * inf is NaN; make the input safe first, as in f(torch.where(ok, x, 1.0))"};
  }
}

}  // namespace torchblame::detail
