#include "anomaly/session/optimizer_step.h"

#include <vector>

#include "anomaly/alarms/audit.h"
#include "anomaly/base/progress.h"
#include "anomaly/base/thread_state.h"
#include "anomaly/provenance/marks.h"
#include "anomaly/tensors/tensors.h"

namespace torchblame::detail {

void before_optimizer_step(std::span<const at::Tensor> parameters, bool guarded) {
  deliver_queued(false);
  const auto policy = active_policy();
  if (!policy || guarded) return;
  // Backward has scanned the gradients, and any op since has marked what it wrote.
  std::vector<at::Tensor> gradients;
  std::vector<const at::Tensor*> owners;
  for (const at::Tensor& parameter : parameters) {
    if (!parameter.grad().defined()) continue;
    if (const auto memory = memory_of(parameter.grad());
        memory && marks_in(memory->region).kinds() == 0) {
      continue;
    }
    for (const at::Tensor& part : unwrapped(parameter.grad())) {
      const auto memory = memory_of(part);
      if (!memory || marks_in(memory->region).kinds() == 0) continue;
      gradients.push_back(part);
      owners.push_back(&parameter);
    }
  }
  static const OpInfo& reader = pseudo_op("the optimizer");
  const Inspection inspection = inspect(gradients, reader);
  const BadTensor* worst = inspection.worst();
  if (worst == nullptr || was_just_reported(*worst->origins.best())) return;
  Harm harm = harm_of(*worst, Harmed::Gradient, FoundAt::OptimizerEntry);
  harm.named = weak_storage_of(unwrapped(*owners[worst->index]).front());
  harm.weights = parameters;
  harm.shows_losses = true;
  harm.facts.gradients.emplace();
  mark_reported(inspection);
  sound_alarm(*policy, harm);
}

void after_optimizer_step() {
  thread_state().is_updating = false;
  count_optimizer_step();
  deliver_queued(false);
}

}  // namespace torchblame::detail
