#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

namespace torchblame::detail {

/// The gradients that a backward pass has left, wherever they have gone.
struct Gradients {
  std::vector<at::Tensor> values;
  /// The weight of each of the first values. Results of `grad` and reduced shards have none.
  std::vector<at::Tensor> weights;
};

Gradients gather_gradients(std::span<const at::Tensor> leaves, std::span<const at::Tensor> results);

/// The parts of these weights' gradients that an op has left a non-finite value in.
Gradients marked_gradients(std::span<const at::Tensor> weights);

}  // namespace torchblame::detail
