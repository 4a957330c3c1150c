#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>
#include <vector>

#include "anomaly/tensors/weak_view.h"

namespace torchblame::detail {

// Reentrant checkpointing runs backward passes of its own, whose leaves are not in the outer graph.
// Some of those leaves are activations that must be freed soon, so none is kept alive.

/// A leaf and its gradient, as plain tensors over their values.
struct LeafGradient {
  at::Tensor leaf;
  at::Tensor gradient;
};

/// Remembers the leaves of a backward pass that has run inside another.
void note_nested_leaves(std::span<const at::Tensor> leaves);

/// Those that are still alive, with their gradients, since the last call on this thread.
std::vector<LeafGradient> take_nested_leaves();

/// The gradients that a backward pass has left, wherever they have gone.
struct Gradients {
  /// After `backward`, true if some are FSDP's flat shards, each with the gradients of many
  /// weights.
  bool has_shards() const { return values.size() > weights.size(); }
  std::vector<at::Tensor> values;
  /// The weight of each of the first values. Results of `grad` and reduced shards have none.
  std::vector<at::Tensor> weights;
};

Gradients gather_gradients(std::span<const at::Tensor> leaves, std::span<const at::Tensor> results);

/// The parts of these weights' gradients that an op has left a non-finite value in.
Gradients marked_gradients(std::span<const at::Tensor> weights);

/// Gradients that are not kept alive. Of a tensor with several parts, it has the first.
class WeakGradients {
 public:
  explicit WeakGradients(const Gradients& gradients);
  /// A tensor that has been freed is undefined.
  Gradients lock() const;

 private:
  std::vector<std::optional<WeakView>> weights_;
  std::vector<std::optional<WeakView>> values_;
};

}  // namespace torchblame::detail
