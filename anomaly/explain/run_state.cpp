#include "anomaly/explain/run_state.h"

#include <algorithm>

#include "anomaly/base/losses.h"
#include "anomaly/base/progress.h"
#include "anomaly/explain/make_report.h"

namespace torchblame::detail {

void add_growth(Diagnosis& diagnosis, const Sizes& sizes) {
  Evidence& evidence = diagnosis.evidence;
  evidence.divergence = find_divergence(diagnosis.losses);
  evidence.knows_weights = sizes.has_each_step;
  evidence.growth = find_growth(sizes.histories, diagnosis.losses, evidence.explosion.has_value());
  if (!evidence.growth) return;
  const WeakView& leader = sizes.weights[evidence.growth->leader];
  evidence.growth->name = name_of(leader.storage());
  // The history has only a few of its values.
  const at::Tensor weight =
      leader.device().is_cpu() || sizes.may_wait ? leader.lock() : at::Tensor();
  evidence.growth->to = std::max(evidence.growth->to, largest_in({&weight, 1}));
}

void add_run_state(Diagnosis& diagnosis, bool in_backward, bool may_wait) {
  const Progress progress = run_progress();
  if (progress.backward_calls == 0) return;
  diagnosis.evidence.error.value().moment = {in_backward, progress.backward_calls,
                                             progress.optimizer_steps};
  diagnosis.evidence.backward_calls = progress.backward_calls;
  diagnosis.losses = latest_losses();
  add_growth(diagnosis, sizes_so_far(may_wait));
}

}  // namespace torchblame::detail
