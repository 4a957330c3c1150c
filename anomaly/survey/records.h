#pragma once

#include <span>

#include "anomaly/base/thread_state.h"
#include "anomaly/survey/tape.h"
#include "anomaly/survey/weights.h"

// A survey is a few steps in which a thread writes down much more than it otherwise does. These
// functions are called only while `ThreadState::surveying` says so.
namespace torchblame::detail {

struct SurveyRecords {
  WeightLedger weights;
  Tape tape{weights};
};

/// This thread's.
SurveyRecords& survey_records();
void forget_survey_records();

/// `is_forward` is false for the ops of a backward pass or of an optimizer.
[[gnu::noinline, gnu::cold]] void survey_call(const Call& call, ThreadState& thread,
                                              bool is_forward);
[[gnu::noinline, gnu::cold]] void survey_views(const OpInfo& op, const at::Tensor& base,
                                               std::span<const at::Tensor> views);
void survey_exit(const at::Tensor& tensor, FindingForm way);

}  // namespace torchblame::detail
