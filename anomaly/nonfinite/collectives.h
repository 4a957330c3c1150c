#pragma once

#include <vector>

#include "anomaly/nonfinite/origin.h"
#include "anomaly/ops/call.h"

namespace torchblame::detail {

/// A collective fills its target later and unseen. Notes whose fault a value there would be: that
/// of a local birth if this rank sent the kind, else another rank's.
void note_collective(const Call& call);

/// The origins of what a collective leaves, given those of what this rank has sent.
Origins origins_after_collective(Origins sent, const OpInfo& op, const Context& context);

/// True once this process has taken part in a collective.
bool has_peers();

/// The living gradient shards that backward passes have reduced since the last call. FSDP moves
/// gradients there, out of the graph's leaves.
std::vector<at::Tensor> take_reduced_shards();

}  // namespace torchblame::detail
