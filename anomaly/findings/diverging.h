#pragma once

#include <optional>
#include <span>

#include "anomaly/findings/detector.h"
#include "anomaly/nonfinite/host_copy.h"
#include "exceptions/report/diagnosis.h"

namespace torchblame::detail {

/// Adds a finding if the loss has exploded and the weights have grown with it. It needs no survey,
/// as both have a history anyway.
class Diverging {
 public:
  /// The optimizer is about to step these weights.
  void see_step(const OptimizerRecord& optimizer, std::span<const at::Tensor> weights,
                Inquiry& inquiry);
  /// Hands in what is known, as no step may follow.
  void conclude(Inquiry& inquiry);

 private:
  /// A run that diverges, whose line is that of the optimizer which steps the leading weight.
  struct Suspicion {
    Evidence evidence;
    WeakView leader;
    Trace step;          ///< This is the step at which it arose, which may be another optimizer's.
    int steps_left = 0;  ///< So many more steps are searched for that optimizer.
  };

  void suspect_explosion();
  /// `owner` is null if no optimizer has been seen to step the leading weight.
  void make_finding(const OptimizerRecord* owner, Inquiry& inquiry);
  void hand_in(Inquiry& inquiry);

  std::optional<Suspicion> suspicion_;
  std::optional<Diagnosis> finding_;
  std::optional<HostCopy> peak_;  ///< This is the largest magnitude in the weight that it names.
};

}  // namespace torchblame::detail
