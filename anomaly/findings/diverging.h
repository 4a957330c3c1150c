#pragma once

#include <optional>

#include "anomaly/findings/detector.h"
#include "anomaly/findings/host_copy.h"
#include "exceptions/report/diagnosis.h"

namespace torchblame::detail {

/// Adds a finding if the loss has exploded and the weights have grown with it. It needs no survey,
/// as both have a history anyway.
class Diverging {
 public:
  /// The optimizer is the one that is about to step.
  void see_step(const OptimizerRecord& optimizer, Inquiry& inquiry);
  /// Hands the finding in, unless the size of a GPU's weight is still on its way.
  void judge(Inquiry& inquiry);

 private:
  std::optional<Diagnosis> finding_;
  std::optional<HostCopy> peak_;  ///< This is the largest magnitude in the weight that it names.
};

}  // namespace torchblame::detail
