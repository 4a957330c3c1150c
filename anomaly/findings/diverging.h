#pragma once

#include <optional>
#include <vector>

#include "anomaly/findings/detector.h"
#include "anomaly/findings/host_copy.h"
#include "anomaly/nonfinite/weight_sizes.h"

namespace torchblame::detail {

/// Adds a finding if the loss has exploded and the weights have grown with it. It needs no survey,
/// as both have a history anyway.
class Diverging {
 public:
  /// The optimizer is the one that is about to step.
  void see_step(const OptimizerRecord& optimizer, Inquiry& inquiry);
  /// Judges the latest explosion, unless the sizes of a GPU's weights are still on their way.
  void judge(Inquiry& inquiry);

 private:
  struct Suspicion {
    Explosion explosion;
    std::vector<double> losses;
    Trace step;
    OptimizerRecord optimizer;
    Sizes sizes;
    std::vector<std::pair<std::size_t, HostCopy>> peaks;  ///< Each has its position in `sizes`.
  };

  std::optional<Suspicion> suspicion_;
};

}  // namespace torchblame::detail
