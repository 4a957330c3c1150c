#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>
#include <vector>

#include "anomaly/base/batch.h"
#include "anomaly/graph/trail.h"

// Turns the end of a trail into a line of the program, and carries the trail on through a loader.

namespace torchblame::detail {

struct IntroducedAt {
  Introduction introduction;
  Place place;
};

/// The result is empty if no line of the program has called the op.
std::optional<IntroducedAt> describe_end(const TrailEnd& end, Property property);

/// Where an operand has got what it was rejected for.
struct Trail {
  std::optional<IntroducedAt> origin;
  std::optional<IntroducedAt> promotion;
};
Trail follow_operand(const TensorRead& operand, const Offender& offender);

/// Follows each property of a worker's batch, as the log that has them stays in the worker.
std::vector<WorkerTrail> follow_batch(std::span<const at::Tensor> tensors,
                                      const BatchSource& source);

}  // namespace torchblame::detail
