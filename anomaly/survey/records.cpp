#include "anomaly/survey/records.h"

#include "anomaly/base/per_thread.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxTapedValues = 200000;

// A program that never calls backward would otherwise be taped for good.
bool has_room_on_tape(ThreadState& thread) {
  Tape& tape = survey_records().tape;
  if (tape.values().size() < kMaxTapedValues && is_seeking_findings()) return true;
  tape.clear();
  thread.surveying = Surveying::Paused;
  return false;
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
  if (is_forward && thread.surveying == Surveying::Ops && !records.weights.is_in_step &&
      has_room_on_tape(thread))
    records.tape.add_call(call);
}

void survey_views(const OpInfo& op, const at::Tensor& base,
                  std::span<const at::Tensor> views) noexcept {
  try {
    if (has_room_on_tape(thread_state())) survey_records().tape.add_views(op, base, views);
  } catch (const std::exception&) {
    thread_state().surveying = Surveying::Paused;
  }
}

}  // namespace torchblame::detail
