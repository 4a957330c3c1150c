#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "anomaly/graph/nodes.h"
#include "anomaly/nonfinite/origin.h"

// What each `GradScaler` has scaled. Until its next update, bad gradients are its own affair.
// A scaler is known by its scale, whose version counts the updates.

namespace torchblame::detail {

void note_scaled_loss(const at::Tensor& loss, const at::Tensor& scaled, const at::Tensor& scale);

/// Tells whether a scaler has ended the step that it was in.
struct ScalerStep {
  bool has_ended() const;

  c10::VariableVersion version{c10::VariableVersion::DISABLED};
  std::int64_t updates = 0;
};

struct LossScaling {
  ScalerStep step;
  at::Tensor scale;                ///< Undefined if the gradients are not scaled.
  std::vector<at::Tensor> losses;  ///< As they were before scaling.
};

/// The scaling of a backward pass from `roots`. One that starts from gradients rather than from a
/// loss, as a pipeline's stage does, may carry scaled ones on.
LossScaling find_loss_scaling(Edges roots, bool keeps_graph, bool starts_from_gradients);

/// True until so many steps in a row have been bad that their cause is worth tracing.
bool is_overflow_routine(const at::Tensor& scale);

/// Counts this step as bad. Gives the number of those in a row, if the scaler cannot recover.
std::optional<int> count_bad_scaled_step(const at::Tensor& scale, const Origin& origin);

}  // namespace torchblame::detail
