#pragma once

// The observer is a kernel on each op's BackendSelect key. That key is on in every thread and lies
// below autograd, autocast, vmap and subclasses, so it sees plain tensors wherever they come from.

namespace torchblame::detail {

/// Gives a kernel to each op that has none yet. Kernels stay for good, since removing one is not
/// safe while other threads run ops.
[[gnu::cold]] void register_kernels();

}  // namespace torchblame::detail
