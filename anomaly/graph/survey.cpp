#include "anomaly/graph/survey.h"

#include "anomaly/base/own_errors.h"

namespace torchblame::detail {

Survey& thread_survey() {
  return per_thread<Survey>();
}

void survey_writes(const Call& call) {
  thread_survey().weights.note_writes(call);
}

// A program that never calls backward would otherwise be surveyed for good. A graph with a gap
// would lead to false findings, so an error empties it too.
void survey_op(const OpRecord& record) {
  Survey& survey = thread_survey();
  if (survey.weights.is_in_step) return;
  try {
    if (is_seeking_findings() && !survey.budget.is_spent_by(survey.graph.bytes()))
      return survey.graph.add(record);
  } catch (const std::exception& error) {
    count_own_error("a survey's graph", error.what());
  }
  drop_surveyed_pass();
}

void drop_surveyed_pass() {
  thread_survey().graph.clear();
  thread_state().surveying = Surveying::Paused;
}

}  // namespace torchblame::detail
