#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "anomaly/base/addresses.h"
#include "anomaly/ops/call.h"
#include "anomaly/stacks/trace.h"

// The latest in-place writes to tensors that autograd may have saved. None is kept while no node
// that could have saved one is left, as in most optimizer steps.

namespace torchblame::detail {

struct InPlaceWrite {
  std::uint64_t tick = 0;
  /// This is compared only among writes since some node was made. A tensor that the node saved has
  /// lived for all that time, so no other counter can have had the address of its counter.
  AddressKey version_counter{};
  std::uint32_t version = 0;  ///< The tensor had this version before the write.
  const OpInfo* op = nullptr;
  Trace trace;
  std::optional<std::int64_t> step;
};

void record_writes(Call& call);

/// A table with `max_norm` changes in forward passes, so a change of it shows no step.
void note_renormed(const at::Tensor& table);
bool is_renormed(const WeakStorage& storage);

/// The writes of all threads after a tick, as far as they are still known, oldest first.
std::vector<InPlaceWrite> writes_after(std::uint64_t tick);

}  // namespace torchblame::detail
