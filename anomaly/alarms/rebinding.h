#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "anomaly/explain/harm.h"
#include "anomaly/provenance/marks.h"

// A loop such as `w = w - rate * gradient` writes to no weight, but makes a new tensor in its
// place.

namespace torchblame::detail {

/// A living tensor with a bad value, which an update has made from a weight.
struct UpdatedWeight {
  LivingValue value;
  WeakStorage old_weight;
  const OpInfo* update = nullptr;
  Trace updated_at;
};

/// Follows the weights of one call of `backward` or `grad` through the ops after that call.
class Rebinding {
 public:
  Rebinding() = default;
  explicit Rebinding(std::span<const WeakView> weights);

  /// The updated weights that hold a value which `is_sought`.
  std::span<const UpdatedWeight> find(const std::function<bool(const LivingValue&)>& is_sought);

 private:
  struct Weight {
    WeakStorage storage;
    std::int64_t size;
  };
  std::vector<Weight> weights_;
  std::uint64_t makings_ = 0;         // This many had been recorded by the call.
  std::vector<UpdatedWeight> found_;  // The makings behind these may since have left the ring.
};

/// A healthy call has had these weights, in a program that uses no optimizer.
void note_weights_of_last_call(std::span<const at::Tensor> weights);

/// The harm of a NaN that has been computed since that call, and has replaced one of its weights.
std::optional<Harm> take_harm_of_last_update();

}  // namespace torchblame::detail
