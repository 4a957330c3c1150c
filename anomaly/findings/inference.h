#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <vector>

#include "anomaly/stacks/trace.h"

namespace torchblame::detail {

/// What the log shows of the passes that a model has run without gradients.
struct Inference {
  bool has_run = false;
  bool has_repeated_input = false;  ///< A layer was given one tensor twice, as for sampling.
  std::vector<Trace> dropouts;
};

Inference inference_since(std::uint64_t tick, std::span<const at::Tensor> weights);

}  // namespace torchblame::detail
