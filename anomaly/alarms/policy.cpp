#include "anomaly/alarms/policy.h"

#include "anomaly/base/blocks.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/base/switches.h"
#include "anomaly/base/thread_state.h"

namespace torchblame::detail {
namespace {

struct ScopePolicy {
  std::shared_ptr<Policy> policy;
};

struct OwnPolicy {
  std::shared_ptr<Policy> policy;
};

}  // namespace

void set_scope_policy(std::shared_ptr<Policy> policy) {
  Locked<ScopePolicy>()->policy = std::move(policy);
}

std::shared_ptr<Policy> swap_own_policy(std::shared_ptr<Policy> policy) {
  return std::exchange(per_thread<OwnPolicy>().policy, std::move(policy));
}

bool has_own_policy() {
  return per_thread<OwnPolicy>().policy != nullptr;
}

bool is_under_run_policy() {
  const Locked<ScopePolicy> scope;
  return !has_own_policy() && scope->policy && scope->policy->is_of_run;
}

std::shared_ptr<Policy> active_policy() {
  const ThreadState& thread = thread_state();
  if (thread.handler_depth > 0 || is_ignoring()) return nullptr;
  if (has_own_policy()) return per_thread<OwnPolicy>().policy;
  if (!is_scanning_ops()) return nullptr;
  return Locked<ScopePolicy>()->policy;
}

}  // namespace torchblame::detail
