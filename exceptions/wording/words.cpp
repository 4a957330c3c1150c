#include "exceptions/wording/words.h"

#include <fmt/format.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "exceptions/wording/autograd_text.h"
#include "exceptions/wording/birth_text.h"
#include "exceptions/wording/call_text.h"
#include "exceptions/wording/check_text.h"
#include "exceptions/wording/death_text.h"
#include "exceptions/wording/error_text.h"
#include "exceptions/wording/finding_text.h"
#include "exceptions/wording/growth_text.h"
#include "exceptions/wording/hang_text.h"
#include "exceptions/wording/harm_text.h"
#include "exceptions/wording/loss_text.h"
#include "exceptions/wording/memory_text.h"
#include "exceptions/wording/offender_text.h"
#include "exceptions/wording/tensor_text.h"

namespace torchblame::detail {
namespace {

void word_by_kind(Draft& draft, const Diagnosis& diagnosis) {
  switch (diagnosis.kind) {
    case ReportKind::NonFinite:
      return word_non_finite(draft, diagnosis);
    case ReportKind::BackwardError:
      return word_backward_error(draft, diagnosis);
    case ReportKind::Inplace:
      return word_inplace(draft, diagnosis);
    case ReportKind::FreedGraph:
      return word_freed_graph(draft, diagnosis);
    case ReportKind::NoGraph:
      return word_no_graph(draft, diagnosis);
    case ReportKind::Exception:
      return word_exception(draft, diagnosis);
    case ReportKind::Check:
      return word_check(draft, diagnosis);
    case ReportKind::DeviceFault:
      return word_device_fault(draft, diagnosis);
    case ReportKind::Finding:
      return word_finding(draft, diagnosis);
    case ReportKind::OutOfMemory:
      return word_out_of_memory(draft, diagnosis);
    case ReportKind::Death:
      return word_death(draft, diagnosis);
    case ReportKind::Hang:
      return word_hang(draft, diagnosis);
  }
}

std::string label_of(const Related& place, const Evidence& evidence) {
  switch (place.relation) {
    case Relation::OwnCode:
      return "the innermost line of your own code";
    case Relation::ForwardCall:
      return "that ran in the backward pass of this call";
    case Relation::GradientGraph:
      return "this call built the graph of its gradient";
    case Relation::ParentNode:
      return "that node is part of this line's gradient";
    case Relation::Mask:
      return fmt::format("the {} of the mask comes from here",
                         kinds_text(evidence.birth.value().mask));
    case Relation::BecameNan:
      return fmt::format("{} turned {} into NaN",
                         site_text(evidence.birth.value().became_nan.value()),
                         kinds_text(evidence.birth->kind));
    case Relation::Harm:
      return harm_label(evidence.harm.value());
    case Relation::Deadline:
      return deadline_label(evidence.harm.value());
    case Relation::Rejection:
      return evidence.error.value().is_torchs ? "it was rejected here"
                                              : "the exception was raised here";
    case Relation::LivingNan:
      return "a tensor still holds a NaN that was born here, from " +
             birth_phrase(place.birth.value());
    case Relation::Save:
      return evidence.error.value().node + " saved it here";
    case Relation::EarlierBackward:
      return "this earlier call freed it";
    case Relation::BackwardCall:
      return "backward() was called here";
    case Relation::GradCall:
      return "grad() was called here";
    case Relation::CheckpointCall:
      return "checkpoint() was called here";
    case Relation::OtherCut:
      return "another cut: " + cut_label(evidence.cuts.at(1));
    case Relation::Surfacing:
      return "the error surfaced here; this line may be innocent";
    case Relation::CheckedValues:
      return "the checked values were computed here";
    case Relation::Candidate:
      return "another candidate";
    case Relation::Underflow:
      return underflow_label(evidence.birth.value().underflow.value());
    case Relation::OperandOrigin:
    case Relation::OperandMaker:
    case Relation::Promotion:
      return origin_label(place, evidence);
    case Relation::Effect:
      return effect_label(evidence.finding.value());
    case Relation::Request:
      return request_label(evidence.memory.value().shortage);
    case Relation::HeldTensors:
      return "its tensors are made here";
    case Relation::Freeze:
      return "this set requires_grad to False on weights that the loss is computed from";
    case Relation::Unwritten:
      return fmt::format("{} got its memory here, and no op was seen to write it since",
                         name_or(evidence.birth.value().unwritten.value().name, "a tensor"));
    case Relation::Checkpoint:
      return "a checkpoint with these keys was saved here";
    case Relation::Wrapper:
      return "a model with these keys was wrapped here";
    case Relation::Loader:
      return "the loader was built here";
    case Relation::Sample:
      return "the dataset gives its samples here";
    case Relation::Crash:
    case Relation::Standing:
    case Relation::CrashedOperand:
      return death_label(place, evidence.death.value());
    case Relation::Whereabouts:
    case Relation::DifferingCall:
    case Relation::UnequalCalls:
    case Relation::OtherFork:
    case Relation::LastBeforeRaise:
      return hang_label(place, evidence.hang.value());
    case Relation::Callback:
      break;
  }
  return "the callback was placed here";
}

// These lines are only waypoints, so each gets one row of the report.
bool is_shown_without_source(Relation relation) {
  using enum Relation;
  return relation == Mask || relation == BecameNan || relation == Harm || relation == Deadline ||
         relation == BackwardCall || relation == GradCall || relation == Surfacing ||
         relation == OperandMaker || relation == Effect || relation == Request ||
         relation == HeldTensors || relation == CrashedOperand || relation == LastBeforeRaise;
}

// Several ranks are often on one line.
bool is_quoted_before(const Related& place, const Diagnosis& diagnosis) {
  const auto quotes_it = [&](const Place& other) {
    return other.source && is_same_place(other, place);
  };
  return diagnosis.kind == ReportKind::Hang &&
         (quotes_it(diagnosis.blame) ||
          std::ranges::any_of(diagnosis.related.data(), &place, quotes_it));
}

// A line with several roles gets one row, and its later entries are left without a label.
void join_labels_of_one_line(std::vector<Related>& related) {
  for (auto later = related.begin(); later != related.end(); ++later) {
    const auto first = std::find_if(related.begin(), later, [&](const Related& each) {
      return is_shown_without_source(each.relation) && each.file == later->file &&
             each.line == later->line;
    });
    if (first != later && is_shown_without_source(later->relation))
      first->label += "; " + std::exchange(later->label, {});
  }
}

}  // namespace

Report put_into_words(Diagnosis diagnosis) {
  Draft draft;
  word_by_kind(draft, diagnosis);
  word_module_calls(draft, diagnosis);
  word_spike(draft, diagnosis.evidence);
  if (diagnosis.evidence.called.has_changed)
    draft.notes.push_back(
        fmt::format("The blamed line is not quoted, as its file has changed since {}.",
                    diagnosis.evidence.death || diagnosis.evidence.hang ? "the process began"
                                                                        : "it was loaded"));
  if (const auto& batch = diagnosis.evidence.batch; batch && !batch->empty())
    draft.notes.push_back("batch: " + *batch);
  diagnosis.blame.label = std::move(draft.label);
  diagnosis.blame.phase =
      diagnosis.phase ? std::optional(enum_name(*diagnosis.phase)) : std::nullopt;
  for (Related& place : diagnosis.related) {
    place.label = label_of(place, diagnosis.evidence);
    if (is_shown_without_source(place.relation) || is_quoted_before(place, diagnosis)) {
      place.source.reset();
      place.column = place.end_column = std::nullopt;
    }
  }
  join_labels_of_one_line(diagnosis.related);
  std::string trend = trend_text(diagnosis.losses, diagnosis.evidence);
  const auto& finding = diagnosis.evidence.finding;
  std::optional<std::string> code =
      finding ? std::optional(code_text(finding->code)) : std::nullopt;
  return {.kind = enum_name(diagnosis.kind),
          .message = std::move(draft.message),
          .blame = diagnosis.blame,
          .related = {diagnosis.related.begin(), diagnosis.related.end()},
          .facts = std::move(draft.facts),
          .notes = std::move(draft.notes),
          .help = std::move(draft.help),
          .losses = diagnosis.losses,
          .samples = diagnosis.samples,
          .remote = diagnosis.is_remote(),
          .diagnosis = std::make_shared<const Diagnosis>(std::move(diagnosis)),
          .trend = std::move(trend),
          .code = std::move(code)};
}

std::string forward_call_text(const std::string& node, Frames forward) {
  Report report{.message = "Error detected in " + node + ". Its forward call:"};
  point_at(report.blame, forward);
  return to_string(report);
}

}  // namespace torchblame::detail
