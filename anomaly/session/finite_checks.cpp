#include "anomaly/session/finite_checks.h"

#include "anomaly/alarms/alarms.h"
#include "anomaly/alarms/queued.h"
#include "anomaly/base/blocks.h"
#include "anomaly/ops/accelerator.h"

namespace torchblame::detail {

void check_finite_now(const at::Tensor& tensor, const Blame* traced_line) {
  if (is_ignoring()) return;
  if (tensor.is_cuda() && accelerator().is_capturing(tensor.device())) {
    accelerator().capture_finite_check(tensor);
    return;
  }
  static const OpInfo& reader = pseudo_op("check_finite");
  Inspection inspection = inspect({&tensor, 1}, reader);
  if (inspection.unreadable > 0) {  // A check is never dropped, even if that takes an op.
    const at::Tensor dense = tensor.is_nested() ? tensor.to_padded_tensor(0) : tensor.to_dense();
    inspection = inspect({&dense, 1}, reader);
  }
  const BadTensor* worst = inspection.worst();
  end_step(worst == nullptr);
  if (worst == nullptr) {
    deliver_queued(false);
    return;
  }
  Harm harm = harm_of(*worst, Harmed::CheckedTensor, FoundAt::Check);
  harm.named = weak_storage_of(worst->part);
  harm.traced_line = traced_line;
  if (traced_line != nullptr && harm.origin->op == &reader) harm.origin_is_hidden = true;
  harm.facts.checked = facts_of(worst->part, "", kAnySize);
  mark_reported(inspection);
  const auto policy = active_policy();
  Policy raising({});
  sound_alarm(policy ? *policy : raising, harm);
}

void check_returned_loss(const at::Tensor& loss) {
  const auto policy = active_policy();
  if (!policy) return;
  const Inspection inspection = inspect({&loss, 1}, backward_reader());
  if (const BadTensor* worst = inspection.worst()) {
    sound_alarm(*policy, harm_of(*worst, Harmed::Loss, FoundAt::StepReturn));
  }
}

}  // namespace torchblame::detail
