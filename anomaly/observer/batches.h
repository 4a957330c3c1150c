#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "anomaly/base/thread_state.h"
#include "anomaly/ops/call.h"

// Ties a loader's tensors to the samples in them, also across processes.

namespace torchblame::detail {

/// A non-finite value in a batch, in a form that can leave a worker process.
struct BatchFlaw {
  std::size_t tensor;  ///< Which of the batch's tensors.
  Kind kind;
  bool is_literal;
  LoaderNote note;
};

/// Finds the non-finite values in a batch that was just collated. In a worker their births are
/// described; elsewhere their marks gain the samples at once, and nothing is returned.
std::vector<BatchFlaw> examine_batch(std::span<const at::Tensor> tensors, const Batch& batch,
                                     bool in_worker);

/// Announces a batch to the process that trains on it.
void adopt_batch(std::span<const at::Tensor> tensors, Batch batch, std::vector<BatchFlaw> flaws);

extern std::atomic<bool> any_batch_adopted;

inline bool has_batches() {
  return any_batch_adopted.load(std::memory_order_relaxed);
}

/// Loaders fetch ahead, so a thread's batch is the one that its ops have read last.
void track_batches(const Call& call, ThreadState& thread);

}  // namespace torchblame::detail
