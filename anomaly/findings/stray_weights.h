#pragma once

#include <map>
#include <vector>

#include "anomaly/findings/detector.h"

namespace torchblame::detail {

/// Counts the steps in which a leaf gets a gradient, has no optimizer, and is not written to.
class StrayWeights {
 public:
  void see_pass(const Pass& pass);
  void see_step();

  /// Those that have been stray for this many steps, in the order in which they were seen.
  std::vector<WeightPtr> stray_for(int steps) const;

 private:
  struct Stray : Streak {
    bool is_reached = false;
    std::uint64_t since = 0;
  };
  Streaks<WeightPtr, Stray> strays_;
};

/// Takes out the weights of optimizers that have not stepped yet.
void drop_optimised(std::vector<WeightPtr>& weights);

}  // namespace torchblame::detail
