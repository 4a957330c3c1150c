#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <span>
#include <unordered_map>
#include <vector>

#include "anomaly/nonfinite/marks.h"
#include "anomaly/tensors/weak_view.h"

// A loop such as `w = w - rate * gradient` writes to no weight, but makes a new tensor in its
// place.

namespace torchblame::detail {

/// True for an op by which such a loop may add its step to a weight.
bool may_be_update(const OpInfo& op);

/// An op that has added something from a gradient to something from a weight.
struct WeightUpdate {
  WeakStorage old_weight;
  const OpInfo* op = nullptr;
  Trace trace;
  std::uint64_t tick = 0;
};

/// A living tensor with a bad value, which comes from an update and has the size of the weight.
struct UpdatedWeight : WeightUpdate {
  LivingValue value;
};

/// Follows the weights and gradients of one call of `backward` or `grad` through the later ops.
class Rebinding {
 public:
  Rebinding() = default;
  Rebinding(std::span<const WeakView> weights, std::span<const at::Tensor> gradients);

  /// The updated weights that hold a value which `is_sought`.
  std::span<const UpdatedWeight> find(const std::function<bool(const LivingValue&)>& is_sought);

  bool has_weight(const void* living_storage) const;

  /// True if a weight has been updated and then freed, whatever has become of the new tensor.
  bool has_replaced_weight() const;
  /// True if the result of such an update is now a parameter, as after `weight.data = ...`.
  bool has_replaced_parameter() const;

 private:
  /// The keys are the addresses of the storages that have come from updates.
  std::unordered_map<const void*, WeightUpdate> follow_ops() const;

  struct Leaf {
    WeakStorage storage;
    std::int64_t size;
  };
  std::vector<Leaf> weights_;
  std::vector<const void*>
      gradients_;               // A new result at one of these addresses is of another tensor.
  std::uint64_t ended_at_ = 0;  // The call ended at this tick.
  std::vector<UpdatedWeight> found_;  // The ops behind these may since have left the log.
};

}  // namespace torchblame::detail
