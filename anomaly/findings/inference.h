#pragma once

#include <cstdint>
#include <unordered_set>
#include <vector>

#include "anomaly/stacks/trace.h"

namespace torchblame::detail {

/// What the log shows of the passes that a model has run without gradients.
struct Inference {
  bool is_validation() const { return has_run && has_metric && !may_repeat_input; }

  bool has_run = false;
  bool is_whole = true;           ///< The log still has the first of them.
  bool has_metric = false;        ///< Their results were reduced to one number, or to classes.
  bool may_repeat_input = false;  ///< A layer may have had the same data twice, as for sampling.
  std::vector<Trace> dropouts;
};

/// `storages` are those of the model's weights.
Inference inference_since(std::uint64_t tick, const std::unordered_set<const void*>& storages);

}  // namespace torchblame::detail
