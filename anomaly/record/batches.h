#pragma once

#include <atomic>
#include <span>

#include "anomaly/base/thread_state.h"
#include "anomaly/ops/call.h"

// Knows which batch of a loader each thread is working on.

namespace torchblame::detail {

/// Remembers which batch the storages of `tensors` belong to.
void register_batch(std::span<const at::Tensor> tensors, Batch batch);

class AnyBatch {
  static constinit inline std::atomic<bool> is_registered_{false};
  friend void register_batch(std::span<const at::Tensor> tensors, Batch batch);
  friend bool has_batches();
};

inline bool has_batches() {
  return AnyBatch::is_registered_.load(std::memory_order_relaxed);
}

/// Loaders fetch ahead, so a thread's batch is the one that its ops have read last.
void track_batches(const Call& call, ThreadState& thread);

/// The first batch that a loader gave after this tick, or null if that is no longer known.
std::shared_ptr<const Batch> batch_fetched_at(std::uint64_t tick);

/// The dataset index of the sample that an element belongs to, if it lies in a loader's own tensor.
std::optional<std::string> sample_at(const at::Tensor& tensor,
                                     std::span<const std::int64_t> position);

}  // namespace torchblame::detail
