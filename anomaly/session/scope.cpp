#include "anomaly/session/scope.h"

#include <torch/csrc/autograd/anomaly_mode.h>

#include <map>
#include <utility>

#include "anomaly/base/progress.h"
#include "anomaly/base/thread_state.h"
#include "anomaly/observer/dispatch.h"
#include "anomaly/observer/observer.h"
#include "anomaly/provenance/marks.h"
#include "anomaly/session/engine.h"
#include "exceptions/shared_state.h"

namespace torchblame::detail {
namespace {

using torch::autograd::AnomalyMode;

struct Scopes {
  std::map<ScopeId, std::shared_ptr<Policy>> open;
  std::int64_t backward_calls_at_start = 0;

  std::shared_ptr<Policy> newest() const { return open.empty() ? nullptr : open.rbegin()->second; }
};

std::atomic<ScopeId> last_scope_id{0};
std::atomic<bool> watching{false};
std::atomic<TorchSwitch> program_switch{{false, true}};

void write_torch_flags() {
  const TorchSwitch wanted = program_switch;
  if (watching) {
    AnomalyMode::set_enabled(true, wanted.enabled && wanted.check_nan);
  } else {
    AnomalyMode::set_enabled(wanted.enabled, wanted.check_nan);
  }
}

void start(Scopes& scopes) {
  program_switch = {AnomalyMode::is_enabled(), AnomalyMode::should_check_nan()};
  interpose_engine(true);
  watching = true;
  write_torch_flags();
  scopes.backward_calls_at_start = progress().backward_calls;
}

void stop(const Scopes& scopes) {
  if (!AnomalyMode::is_enabled()) program_switch = {false, AnomalyMode::should_check_nan()};
  watching = false;
  write_torch_flags();
  interpose_engine(false);
  // A scope around one step is part of a longer run. A scope around several was the run.
  if (progress().backward_calls - scopes.backward_calls_at_start > 1) {
    progress().backward_calls = 0;
    progress().optimizer_steps = 0;
    forget_losses();
  }
}

void apply(Scopes& scopes) {
  const std::shared_ptr<Policy> policy = scopes.newest();
  if (policy && !watching) start(scopes);
  if (!policy && watching) stop(scopes);
  set_observing(policy && policy->options.check_nan);
}

}  // namespace

ScopeId next_scope_id() {
  return ++last_scope_id;
}

void open_scope(ScopeId id, std::shared_ptr<Policy> policy) {
  if (policy && policy->options.check_nan) register_kernels();
  const Locked<Scopes> scopes;
  scopes->open.emplace(id, std::move(policy));
  apply(*scopes);
}

void close_scope(ScopeId id) {
  decltype(Scopes::open)::node_type
      closed;  // Its handler may need the GIL to die: not in the lock.
  {
    const Locked<Scopes> scopes;
    closed = scopes->open.extract(id);
    apply(*scopes);
  }
  if (watching) return;
  prune_marks();
  thread_state().batch = nullptr;
}

bool is_watching() {
  return watching.load(std::memory_order_relaxed);
}

std::shared_ptr<Policy> active_policy() {
  const ThreadState& thread = thread_state();
  if (thread.unwatched > 0 || thread.ignoring > 0) return nullptr;
  if (thread.own_policy) return thread.own_policy;
  if (!is_observing()) return nullptr;
  return Locked<Scopes>()->newest();
}

TorchSwitch torch_switch() {
  if (is_watching()) return program_switch.load(std::memory_order_relaxed);
  return {AnomalyMode::is_enabled(), AnomalyMode::should_check_nan()};
}

void set_torch_switch(TorchSwitch state) {
  const Locked<Scopes> scopes;
  program_switch = state;
  write_torch_flags();
}

void restore_torch_flag() {
  if (AnomalyMode::is_enabled() || !is_watching()) return;
  set_torch_switch({false, AnomalyMode::should_check_nan()});
}

}  // namespace torchblame::detail
