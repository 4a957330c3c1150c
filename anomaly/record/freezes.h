#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

#include "anomaly/stacks/trace.h"

// Remembers the line that has last set `requires_grad` to False on each weight, which runs no op.

namespace torchblame::detail {

/// The running line has set `requires_grad` on a weight, to either value.
void note_requires_grad(const at::Tensor& weight);

/// A frozen weight is about to get the storage of `values`, as it does in `.to()`.
void carry_freeze_over(const at::Tensor& weight, const at::Tensor& values);

/// The address of a storage, and a tick at which it was used without requiring grad.
struct FrozenUse {
  const void* storage;
  std::uint64_t tick;
};

/// The lines that had frozen these storages by then, the latest first.
std::vector<Trace> freezing_lines(std::span<const FrozenUse> uses);

}  // namespace torchblame::detail
