#include "anomaly/alarms/queued.h"

#include "anomaly/alarms/audit.h"
#include "anomaly/alarms/held.h"
#include "anomaly/alarms/late.h"
#include "anomaly/alarms/replays.h"
#include "anomaly/nonfinite/collectives.h"
#include "anomaly/ops/accelerator.h"
#include "torchblame/errors.h"

namespace torchblame::detail {

bool is_optimizer_recovering() {
  return is_any_alarm_held() &&
         has_role(Trace::capture().resolve(Naming::LinesOnly), Role::OptimizerStep);
}

void deliver_damage(Policy& policy, bool is_last_chance) {
  if (auto harm = audit_state(is_last_chance || is_any_alarm_held())) {
    merge_held_into(*harm);
    sound_alarm(policy, *harm);
  }
}

void deliver_queued(bool wait) {
  deliver_failed_checks(wait);
  const auto policy = active_policy();
  if (!policy) return;
  if (wait) conclude_put_off(true);
  deliver_from_replays(*policy, wait);
  // What a rank knows of a step that has not been waited for depends on its own journal's length.
  if (has_peers() && count_put_off() > 0) return;
  if (!is_optimizer_recovering()) deliver_damage(*policy, wait);
}

void settle(const Policy* policy) {
  deliver_queued(true);
  if (policy != nullptr) review_held(Deadline::End, policy);
}

void log_queued(const Policy* policy) {
  const bool may_wait = accelerator().wait_briefly();
  for (;;) {
    try {
      deliver_queued(may_wait);
      if (policy != nullptr && may_wait) review_held(Deadline::End, policy, true);
      return;
    } catch (const Error& alarm) {
      deliver(alarm.report(), Channel::LogWarning);
    }
  }
}

}  // namespace torchblame::detail
