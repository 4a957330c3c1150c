#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "anomaly/ops/call.h"
#include "anomaly/stacks/trace.h"
#include "exceptions/evidence.h"

// Follows values that have lost their graph, so that "does not require grad" can say where.

namespace torchblame::detail {

struct Cut {
  CutKind kind = CutKind::Detach;
  const OpInfo* op = nullptr;
  Trace trace;
  std::optional<std::int64_t> step;
  Trace source;           ///< Of the node whose value was cut off.
  bool is_guess = false;  ///< See `CutFacts::is_guess`.
};

void track_cuts(const Call& call);

/// Ends a backward pass, whose ops are not tracked. Its `results` have no graph because of `call`.
void note_gradients(std::span<const at::Tensor> results, const Trace& call);

/// The cuts that `tensor` descends from, likeliest first: at most two.
std::vector<Cut> cuts_of(const at::Tensor& tensor);

}  // namespace torchblame::detail
