#include "anomaly/session/optimizer_step.h"

#include <utility>
#include <vector>

#include "anomaly/alarms/alarms.h"
#include "anomaly/alarms/held.h"
#include "anomaly/alarms/late.h"
#include "anomaly/alarms/queued.h"
#include "anomaly/alarms/replays.h"
#include "anomaly/base/progress.h"
#include "anomaly/base/shield.h"
#include "anomaly/base/thread_state.h"
#include "anomaly/base/torch_compat.h"
#include "anomaly/nonfinite/deferred/inbox.h"
#include "anomaly/nonfinite/deferred/journal.h"
#include "anomaly/nonfinite/deferred/readings.h"
#include "anomaly/record/running_op.h"
#include "anomaly/session/gradients.h"
#include "anomaly/session/surveys.h"

namespace torchblame::detail {

namespace {

Gradients gradients_of(std::span<const at::Tensor> weights) {
  Gradients all;
  for (const at::Tensor& weight : weights) {
    for (at::Tensor& part : unwrapped(weight.grad())) {
      all.weights.push_back(weight);
      all.values.push_back(std::move(part));
    }
  }
  return all;
}

void before_update(std::span<const at::Tensor> parameters, OptimizerKind kind) {
  const auto policy = active_policy();
  if (!policy) return;
  if ((has_entries() || count_put_off() > 0) && !is_in_backward_pass()) {
    conclude_put_off(false, gradients_of(parameters).values);
    deliver_damage(*policy);
  }
  if (kind == OptimizerKind::Scaled || (policy->holds_alarms && kind != OptimizerKind::Plain))
    return;
  // Backward has scanned the gradients, and any op since has marked what it wrote.
  const bool has_replayed = take_has_replayed();
  const Gradients marked = has_replayed ? gradients_of(parameters) : marked_gradients(parameters);
  static const OpInfo& reader = pseudo_op("the optimizer");
  const Inspection inspection = inspect(marked.values, reader);
  const BadTensor* worst = inspection.worst();
  if (worst == nullptr) {
    raise_if_step_is_unsafe(parameters, nullptr);
    return;
  }
  const OriginPtr origin = worst->origins.best();
  const bool is_known = was_just_reported(*origin);
  mark_reported(inspection);
  if (raise_if_step_is_unsafe(parameters, origin.get()) || is_known) return;
  Harm harm = harm_of(*worst, Harmed::Gradient, FoundAt::OptimizerEntry);
  if (has_replayed && origin->how == HowBorn::Outside) harm.origin = born_in_replay();
  harm.named = weak_storage_of(unwrapped(marked.weights[worst->index]).front());
  harm.add_weights(parameters);
  harm.add_losses();
  harm.facts.gradients.emplace();
  sound_alarm(*policy, harm);
}

void survey_update(const Update& update, OptimizerKind kind, bool is_after_closure) {
  survey([&](Surveyor& surveyor) {
    surveyor.before_update(update, kind == OptimizerKind::Plain, is_after_closure);
  });
  deliver_surveyed();
}

}  // namespace

void after_closure(const Update& update, OptimizerKind kind) {
  before_update(update.weights, kind);
  survey_update(update, kind, true);
}

void before_optimizer_step(const Update& update, OptimizerKind kind, bool has_closure) {
  const std::span<const at::Tensor> parameters = update.weights;
  deliver_failed_checks(false);
  if (const auto policy = active_policy()) deliver_damage(*policy);
  if (!has_closure) survey_update(update, kind, false);
  ThreadState& thread = thread_state();
  if (!has_closure && kind == OptimizerKind::Plain && count_put_off() > 0 &&
      !is_in_backward_pass()) {
    // The optimizer sorts its tensors first, and the GPU can finish the backward pass meanwhile.
    thread.before_next_write = [weights = std::vector(parameters.begin(), parameters.end()), kind] {
      shielded("an optimizer", [&] { before_update(weights, kind); });
    };
  } else if (!has_closure) {
    before_update(parameters, kind);
  }
  thread.is_updating = true;
}

bool needs_weights_after_step() {
  return is_any_alarm_held() || has_entries();
}

void after_optimizer_step(std::span<const at::Tensor> parameters, OptimizerKind kind) {
  ThreadState& thread = thread_state();
  thread.is_updating = false;
  if (const auto overdue = std::exchange(thread.before_next_write, nullptr)) overdue();
  count_optimizer_step();
  record_progress();
  deliver_failed_checks(false);
  const auto policy = active_policy();
  if (!policy) return;
  if (has_entries() && !scans_each_result()) {
    static const OpInfo& reader = pseudo_op("the optimizer");
    const std::vector<at::Tensor> scanned = is_any_alarm_held()
                                                ? std::vector(parameters.begin(), parameters.end())
                                                : without_large_tables(parameters);
    PendingInspection weights(scanned, reader);
    if (!weights.is_waiting_for_device()) weights.finish();
  }
  if (is_any_alarm_held()) end_journal();  // Only then is it known what the step has written.
  deliver_damage(*policy);
  if (kind != OptimizerKind::Scaled) note_finite_step(parameters, kind == OptimizerKind::Searching);
  survey([](Surveyor& surveyor) { surveyor.after_update(); });
  deliver_surveyed();
}

}  // namespace torchblame::detail
