#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "anomaly/call.h"
#include "anomaly/thread_state.h"

// Follows values that have lost their graph, so that "does not require grad" can say where.

namespace torchblame::detail {

enum class CutKind : std::uint8_t { Detach, NoGrad, Data, Item, Discrete, Gradient };

struct Cut {
  CutKind kind = CutKind::Detach;
  const OpInfo* op = nullptr;
  Trace trace;
  std::optional<std::int64_t> step;
};

void track_cuts(const Call& call, const ThreadState& thread);

/// What this thread's backward pass computes from now on has no graph, because of `call`.
void note_backward_call(const Trace& call);

/// The cuts that `tensor` descends from, likeliest first: at most two.
std::vector<Cut> cuts_of(const at::Tensor& tensor);

}  // namespace torchblame::detail
