#pragma once

#include <cstddef>

#include "anomaly/base/thread_state.h"
#include "anomaly/ops/call.h"

// Keeps the process's record up to date with the step, the op in flight, and any giant request for
// memory that this makes.

namespace torchblame::detail {

/// Both are for a thread that is recorded. The first returns the call that encloses this one.
const Call* note_running_op(const Call& call, ThreadState& thread);
void note_finished_op(const Call* outer, ThreadState& thread);

/// Notes a backward call, an optimizer's step or a batch.
void record_progress();

/// Lets us see each large allocation on the CPU. The memory still comes from torch's allocator.
void watch_large_requests();

}  // namespace torchblame::detail
