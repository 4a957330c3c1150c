#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>

#include "anomaly/alarms/policy.h"
#include "anomaly/nonfinite/origin.h"

// The replay of a CUDA graph calls no `backward`, so the graph must test its own step.

namespace torchblame::detail {

/// Adds a scan of a backward pass's losses and gradients to the graph that is being captured.
void watch_in_graph(std::span<const at::Tensor> losses, std::span<const at::Tensor> gradients,
                    std::span<const at::Tensor> weights);

/// Delivers what those scans have found in the replays that have ended. It waits only if there is
/// something.
void deliver_from_replays(Policy& policy, bool has_waited = false);

/// A graph has been replayed, and may have written gradients without any op.
void note_replay();
bool take_has_replayed();
OriginPtr born_in_replay();

}  // namespace torchblame::detail
