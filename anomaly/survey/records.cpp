#include "anomaly/survey/records.h"

#include "anomaly/base/per_thread.h"
#include "exceptions/own_errors.h"

namespace torchblame::detail {
namespace {

// A program that never calls backward would otherwise be taped for good. A tape with a gap would
// lead to false findings, so an error empties it too.
template <class Add>
void add_to_tape(ThreadState& thread, Add add) {
  Tape& tape = survey_records().tape;
  try {
    if (!tape.is_full() && is_seeking_findings()) return add(tape);
  } catch (const std::exception& error) {
    count_own_error("the tape", error.what());
  }
  tape.clear();
  thread.surveying = Surveying::Paused;
}

}  // namespace

SurveyRecords& survey_records() {
  return per_thread<SurveyRecords>();
}

void forget_survey_records() {
  SurveyRecords& records = survey_records();
  records.tape.clear();
  records.weights = {};
}

void survey_call(const Call& call, ThreadState& thread, bool is_forward) {
  SurveyRecords& records = survey_records();
  if (call.op.special == Special::Collective) {
    for (const Operand& operand : call.operands) {
      if (memory_of(*operand.tensor)) records.weights.exchanged += operand.tensor->numel();
    }
    return;
  }
  if (call.op.written != 0) records.weights.note_writes(call);
  if (is_forward && thread.surveying == Surveying::Ops && !records.weights.is_in_step)
    add_to_tape(thread, [&](Tape& tape) { tape.add_call(call); });
}

void survey_views(const OpInfo& op, const at::Tensor& base, std::span<const at::Tensor> views) {
  add_to_tape(thread_state(), [&](Tape& tape) { tape.add_views(op, base, views); });
}

void survey_exit(const at::Tensor& tensor, FindingForm way) {
  add_to_tape(thread_state(), [&](Tape& tape) { tape.add_exit(tensor, way, Value().number); });
}

}  // namespace torchblame::detail
