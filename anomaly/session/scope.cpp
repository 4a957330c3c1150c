#include "anomaly/session/scope.h"

#include <map>
#include <utility>

#include "anomaly/alarms/last_update.h"
#include "anomaly/base/progress.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/base/switches.h"
#include "anomaly/base/thread_state.h"
#include "anomaly/nonfinite/marks.h"
#include "anomaly/nonfinite/weight_sizes.h"
#include "anomaly/observer/dispatch.h"
#include "anomaly/observer/results.h"
#include "anomaly/ops/bounds.h"
#include "anomaly/session/engine.h"
#include "anomaly/session/surveys.h"

namespace torchblame::detail {
namespace {

struct Scopes {
  std::map<ScopeId, std::shared_ptr<Policy>> open;
  std::int64_t backward_calls_at_start = 0;

  void start() {
    interpose_engine(true);
    set_tracing_nodes(true);
    backward_calls_at_start = total_progress().backward_calls;
  }

  void stop() const {
    set_tracing_nodes(false);
    interpose_engine(false);
    // A scope around one step is part of a longer run. A scope around several was the run.
    if (total_progress().backward_calls - backward_calls_at_start > 1) {
      end_run();
      forget_sizes();
    }
  }

  void apply() {
    const std::shared_ptr<Policy> newest = open.empty() ? nullptr : open.rbegin()->second;
    if (newest && !is_tracing_nodes()) start();
    if (!newest && is_tracing_nodes()) stop();
    set_scope_policy(newest);
    if (newest) set_scan_mode(newest->options.scan);
    const bool scans = newest && newest->options.check_nan;
    set_seeking_findings(
        scans && (newest->options.finding_handler || newest->options.on_finding != OnFinding::Off));
    if (exchange_scanning_ops(scans) != scans) forget_bounds();
  }
};

}  // namespace

void open_scope(ScopeId id, std::shared_ptr<Policy> policy) {
  if (policy) register_kernels();
  if (policy && policy->is_of_run) on_nan_result(note_nan_result);
  surveyor().renew_allowance();
  const Locked<Scopes> scopes;
  scopes->open.emplace(id, std::move(policy));
  scopes->apply();
}

void close_scope(ScopeId id) {
  // A handler may need the GIL to die, so the policy must outlive the lock.
  decltype(Scopes::open)::node_type closed;
  {
    const Locked<Scopes> scopes;
    closed = scopes->open.extract(id);
    scopes->apply();
  }
  if (is_tracing_nodes()) return;
  prune_marks();
  drop_surveyed_ops();
  ThreadState& thread = thread_state();
  thread.batch = nullptr;
  thread.is_updating = thread.backward_depth > 0;  // A step may have ended in an exception.
}

void start_afresh() {
  end_run();
  forget_sizes();
  forget_births();
  forget_surveys();
  thread_state().batch = nullptr;
}

}  // namespace torchblame::detail
