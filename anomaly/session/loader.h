#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

#include "anomaly/nonfinite/origin.h"

// Ties the non-finite values in a loader's batch to their samples, also across processes.

namespace torchblame::detail {

/// A non-finite value in a batch, in a form that can leave a worker process.
struct BatchFlaw {
  std::size_t tensor;  ///< This is its position among the tensors of the batch.
  NonFinite kind;
  HowBorn how;
  bool looks_like_mask;
  LoaderNote note;
};

/// Finds the non-finite values in a batch that was just collated. In a worker their births are
/// described; elsewhere their marks gain the samples at once, and nothing is returned.
std::vector<BatchFlaw> examine_batch(std::span<const at::Tensor> tensors, const Batch& batch,
                                     bool in_worker);

/// Announces a batch to the process that trains on it.
void adopt_batch(std::span<const at::Tensor> tensors, Batch batch, std::vector<BatchFlaw> flaws);

}  // namespace torchblame::detail
