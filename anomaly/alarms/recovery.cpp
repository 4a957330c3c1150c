#include "anomaly/alarms/recovery.h"

namespace torchblame::detail {

bool has_replaced_gradients(const Conduct& conduct) {
  if (!conduct.had_bad_gradients) return conduct.has_repaired_in_backward;
  // Gradients that were only cleared do not count, as every loop clears them.
  return conduct.gradients == GradientsNow::Finite ||
         (conduct.gradients == GradientsNow::Cleared && conduct.has_changed_weights);
}

std::optional<Outcome> judge_conduct(const Conduct& conduct, Deadline deadline) {
  if (has_replaced_gradients(conduct)) return Outcome::Replaced;
  const Outcome overdue = deadline == Deadline::NextBackward ? Outcome::NextBackward : Outcome::End;
  if (conduct.has_changed_weights) return overdue;  // The step was taken on a bad loss.
  const bool are_cleared = conduct.gradients == GradientsNow::Cleared;
  // A loop that accumulates gradients decides only after its last backward pass.
  if (deadline == Deadline::NextBackward && !are_cleared) return std::nullopt;
  if (conduct.has_scaler_skipped) return Outcome::SkippedByScaler;
  // Every loop reads its loss to print it. One that then drops a step has had a reason.
  const bool has_chosen = conduct.has_read && conduct.has_optimizer && are_cleared;
  return conduct.has_tested || has_chosen ? Outcome::Withheld : overdue;
}

bool is_forgiven(Outcome outcome) {
  return outcome <= Outcome::SentAway;
}

}  // namespace torchblame::detail
