#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

// Reentrant checkpointing runs backward passes of its own, whose leaves are not in the outer graph.
// Some of those leaves are activations that must be freed soon, so none is kept alive.

namespace torchblame::detail {

/// A leaf and its gradient, as plain tensors over their values.
struct LeafGradient {
  at::Tensor leaf;
  at::Tensor gradient;
};

/// Remembers the leaves of a backward pass that has run inside another.
void note_nested_leaves(std::span<const at::Tensor> leaves);

/// Those that are still alive, with their gradients, since the last call on this thread.
std::vector<LeafGradient> take_nested_leaves();

}  // namespace torchblame::detail
