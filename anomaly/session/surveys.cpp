#include "anomaly/session/surveys.h"

#include "anomaly/alarms/findings.h"
#include "anomaly/base/blocks.h"
#include "anomaly/base/own_errors.h"
#include "anomaly/base/torch_compat.h"
#include "anomaly/explain/make_report.h"
#include "anomaly/findings/late_findings.h"
#include "anomaly/graph/survey.h"
#include "anomaly/nonfinite/escapes.h"
#include "anomaly/ops/accelerator.h"

namespace torchblame::detail {
namespace {

// A detector may ask Python, which may then run a finalizer or a signal handler of the program's.
// Whatever that does must not change the detectors or the graph under the one that has asked.
struct SurveyDepth {
  int value = 0;
};

// `replay` runs a step twice, and the backward pass of a captured graph computes nothing.
bool may_survey() {
  return is_seeking_findings() && !has_own_policy() && thread_state().handler_depth == 0 &&
         per_thread<SurveyDepth>().value == 0 && !is_ignoring() && !is_in_backward_pass() &&
         !accelerator().is_capturing_anywhere();
}

}  // namespace

void survey(c10::function_ref<void(Surveyor&)> show) {
  if (!may_survey()) return;
  const Nested unobserved(thread_state().unobserved_depth);
  const Nested under_way(per_thread<SurveyDepth>().value);
  try {
    show(surveyor());
  } catch (const std::exception& error) {
    count_own_error("a survey", error.what());
    surveyor().stop();
  }
  count_unmade_report();
}

void deliver_surveyed() {
  std::vector<Diagnosis>& findings = surveyor().inquiry.findings;
  if (const auto policy = !findings.empty() && may_survey() ? active_policy() : nullptr)
    deliver_findings(*policy, findings);
}

void conclude_findings() {
  survey([](Surveyor& surveyor) { surveyor.conclude(); });
  deliver_surveyed();
}

void drop_surveyed_ops() {
  if (per_thread<SurveyDepth>().value == 0) thread_survey().graph.clear();
}

void forget_surveys() {
  surveyor().forget();
  thread_survey().graph.clear();
  thread_survey().weights = {};
  take_escapes(0);
  take_findings_of_idle_runs();
}

}  // namespace torchblame::detail
