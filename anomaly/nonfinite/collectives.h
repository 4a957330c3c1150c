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

/// True once tensors have come from other ranks in a forward pass, or gradients have been sharded.
bool computes_with_peers();
/// FSDP frees its weights after use also where it has no peers.
void note_sharded_weights();

/// Collectives on all threads have been given this many values so far.
std::int64_t values_exchanged();

inline bool is_sent(const Call& call, const Operand& operand) {
  return operand.argument != 0 || call.op.has(kSendsTarget);
}

/// A backward pass has given bad gradients to a reduce-scatter, which may leave none on this rank.
void note_sent_gradients(const Origins& origins, const Context& context);
/// The origins of those that were sent between two ticks.
Origins sent_gradients(std::uint64_t since, std::uint64_t until);

/// The living gradient shards that backward passes have reduced since the last call. FSDP moves
/// gradients there, out of the graph's leaves.
std::vector<at::Tensor> take_reduced_shards();

}  // namespace torchblame::detail
