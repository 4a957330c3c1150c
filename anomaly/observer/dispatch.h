#pragma once

#include <ATen/core/boxing/KernelFunction.h>
#include <ATen/core/operator_name.h>

#include <atomic>
#include <optional>

#include "anomaly/ops/op_info.h"

// The observer is a kernel on each op's BackendSelect key. That key is on in every thread and lies
// below autograd, autocast, vmap and subclasses, so it sees plain tensors wherever they come from.

namespace torchblame::detail {

inline constexpr c10::DispatchKeySet kBelowObserver(c10::DispatchKeySet::FULL_AFTER,
                                                    c10::DispatchKey::BackendSelect);

extern std::atomic<bool> new_ops_defined;

inline bool has_new_ops() {
  return new_ops_defined.load(std::memory_order_relaxed);
}

/// Gives a kernel to each op that has none yet. Kernels stay for good, since removing one is not
/// safe while other threads run ops.
[[gnu::cold]] void register_kernels();

/// A kernel that needs no boxing, if the op is common enough to have one.
std::optional<c10::KernelFunction> unboxed_kernel(const c10::OperatorName& name, const OpInfo& op);

}  // namespace torchblame::detail
