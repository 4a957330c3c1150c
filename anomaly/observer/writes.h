#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "anomaly/base/thread_state.h"
#include "anomaly/ops/call.h"

// The latest in-place writes to tensors that autograd may have saved. None is kept while no node
// that could have saved one is left, as in most optimizer steps.

namespace torchblame::detail {

struct InPlaceWrite {
  const void* version_counter = nullptr;
  std::uint32_t version = 0;  ///< Before the write.
  const OpInfo* op = nullptr;
  Trace trace;
  std::optional<std::int64_t> step;
};

/// Writes recorded so far.
std::uint64_t write_count();

void record_writes(const Call& call, const ThreadState& thread);

/// The writes from number `first` on that are still known, oldest first.
std::vector<InPlaceWrite> writes_since(std::uint64_t first);

}  // namespace torchblame::detail
