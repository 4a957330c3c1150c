#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

#include "anomaly/tensors/weak_view.h"
#include "exceptions/report/growth.h"

// A short history of the sizes of weights and gradients, from a few of their values.

namespace torchblame::detail {

/// Samples the weights on the CPU that a backward pass has reached. `gradients` has one for each,
/// unless they are scaled.
void note_sizes(std::span<const at::Tensor> weights, std::span<const at::Tensor> gradients);

/// Does the same for those on a GPU, without a wait.
void note_sizes_on_device(std::span<const at::Tensor> weights,
                          std::span<const at::Tensor> gradients);

/// An optimizer is about to step these weights at this learning rate.
void note_rate(std::span<const at::Tensor> weights, double rate);

void forget_sizes();

struct Sizes {
  std::vector<SizeHistory> histories;
  std::vector<WeakView> weights;  ///< There is one for each history.
  bool has_each_step = false;
  bool may_wait = false;
};

/// The histories of the living weights. Each ends with its size now, for which this waits for a GPU
/// if it `may_wait`.
Sizes sizes_so_far(bool may_wait);

/// The largest finite magnitude in some tensors on any device.
double largest_in(std::span<const at::Tensor> tensors);

}  // namespace torchblame::detail
