#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "anomaly/stacks/trace.h"

// Remembers the line that has last set `requires_grad` to False on each weight, which runs no op.

namespace torchblame::detail {

void note_freeze(const at::Tensor& weight);

/// A frozen weight is about to get the storage of `values`, as it does in `.to()`.
void carry_freeze_over(const at::Tensor& weight, const at::Tensor& values);

/// The address of a storage, and a tick at which it was used without requiring grad.
struct FrozenUse {
  const void* storage;
  std::uint64_t tick;
};

/// The latest of the lines that had frozen these storages by then. It is empty if none was seen.
Trace latest_freeze(std::span<const FrozenUse> uses);

}  // namespace torchblame::detail
