#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "anomaly/base/record_memory.h"
#include "anomaly/ops/call.h"
#include "anomaly/stacks/trace.h"
#include "anomaly/tensors/storage_map.h"
#include "anomaly/tensors/weak_view.h"
#include "exceptions/report/finding.h"

namespace torchblame::detail {

/// The latest writes to one storage, as ticks.
struct Writes {
  WeakStorage storage;
  std::uint64_t last = 0;
  std::uint64_t last_outside_step = 0;
  std::uint64_t last_fill = 0;
  /// This leaves out what a step does on the way: it may add its momentum to a gradient, and a
  /// fused kernel declares all its tensors as written. `additions` counts those writes.
  std::uint64_t last_replacement = 0;
  std::int64_t additions = 0;
  Trace filled_by;
  bool holds_zeros = false;  ///< No op has done more than scale it since that fill.
};

/// What surveys have seen of one leaf that requires grad. It keeps no tensor alive.
struct Weight {
  explicit Weight(WeakView leaf) : view(std::move(leaf)) {}

  /// The address by which the program's objects are searched. It is null once the weight is dead.
  const void* storage() const {
    return view.storage().is_known_dead() ? nullptr : view.storage().last_address();
  }
  bool is_settled(FindingCode code) const { return (settled_ >> static_cast<int>(code) & 1) != 0; }
  /// No later survey asks the question of this code again.
  void settle(FindingCode code) { settled_ |= 1U << static_cast<int>(code); }

  WeakView view;
  std::uint64_t seen_at = 0;     ///< This and the two below are ticks.
  std::uint64_t reached_at = 0;  ///< A backward pass last left it a gradient then.
  std::uint64_t dropped_at = 0;  ///< Its gradient was last set to None then, by `dropped_by`.
  Trace dropped_by;
  bool is_optimised = false;
  std::shared_ptr<const Writes> writes;
  std::shared_ptr<const Writes> gradient;  ///< This is null unless the gradient has a storage.

 private:
  std::uint32_t settled_ = 0;
};
using WeightPtr = std::shared_ptr<Weight>;

/// The leaves that one thread's surveys have met.
class WeightLedger {
 public:
  /// These give null for a tensor whose values cannot be reached.
  WeightPtr obtain(WeakView leaf);
  WeightPtr obtain(const at::Tensor& leaf);
  WeightPtr find(const at::Tensor& leaf) const;

  /// Follows the writes to `gradient` from now on, as that of `weight`.
  void follow(Weight& weight, const at::Tensor& gradient);
  void note_writes(const Call& call);
  void note_dropped_gradient(const at::Tensor& leaf);
  /// Forgets the weights and the gradients that have been freed.
  void prune() { storages_.prune(); }

  bool is_in_step = false;

 private:
  struct InStorage {
    std::shared_ptr<Writes> writes;
    // Several weights can lie in one storage, at different offsets.
    std::map<std::int64_t, WeightPtr, std::less<>,
             RecordAllocator<std::pair<const std::int64_t, WeightPtr>>>
        weights;
  };

  InStorage& entry_of(const WeakStorage& storage);

  StorageMap<InStorage> storages_;
};

}  // namespace torchblame::detail
