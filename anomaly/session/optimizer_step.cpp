#include "anomaly/session/optimizer_step.h"

#include "anomaly/alarms/alarms.h"
#include "anomaly/alarms/held.h"
#include "anomaly/alarms/queued.h"
#include "anomaly/base/progress.h"
#include "anomaly/base/thread_state.h"
#include "anomaly/provenance/device_log.h"
#include "anomaly/session/gradients.h"

namespace torchblame::detail {

void before_update(std::span<const at::Tensor> parameters, OptimizerKind kind) {
  const auto policy = active_policy();
  if (!policy || kind == OptimizerKind::Scaled ||
      (policy->holds_alarms && kind != OptimizerKind::Plain))
    return;
  // Backward has scanned the gradients, and any op since has marked what it wrote.
  const Gradients marked = marked_gradients(parameters);
  static const OpInfo& reader = pseudo_op("the optimizer");
  const Inspection inspection = inspect(marked.values, reader);
  const BadTensor* worst = inspection.worst();
  if (worst == nullptr) {
    object_to_step(parameters, nullptr);
    return;
  }
  const OriginPtr origin = worst->origins.best();
  const bool is_known = was_just_reported(*origin);
  mark_reported(inspection);
  if (object_to_step(parameters, origin.get()) || is_known) return;
  Harm harm = harm_of(*worst, Harmed::Gradient, FoundAt::OptimizerEntry);
  harm.named = weak_storage_of(unwrapped(marked.weights[worst->index]).front());
  harm.add_weights(parameters);
  harm.add_losses();
  harm.facts.gradients.emplace();
  sound_alarm(*policy, harm);
}

void before_optimizer_step(std::span<const at::Tensor> parameters, OptimizerKind kind,
                           bool has_closure) {
  deliver_failed_checks(false);
  if (const auto policy = active_policy()) deliver_damage(*policy);
  if (!has_closure) before_update(parameters, kind);
  thread_state().is_updating = true;
}

void after_optimizer_step(std::span<const at::Tensor> parameters, OptimizerKind kind) {
  thread_state().is_updating = false;
  count_optimizer_step();
  deliver_failed_checks(false);
  const auto policy = active_policy();
  if (!policy) return;
  if (is_any_alarm_held()) settle_device_log();  // Only then is it known what the step has written.
  deliver_damage(*policy);
  if (kind != OptimizerKind::Scaled) note_finite_step(parameters, kind == OptimizerKind::Searching);
}

}  // namespace torchblame::detail
