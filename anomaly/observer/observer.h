#pragma once

#include <ATen/Parallel.h>

#include <exception>

#include "anomaly/base/switches.h"
#include "anomaly/base/thread_state.h"
#include "anomaly/ops/call.h"

namespace torchblame::detail {

/// Has the observer call `work` once, after the next op. The dispatcher's lock is free by then.
void run_after_next_op(void (*work)());

/// This thread's state if an op that starts now is to be observed, else null.
inline ThreadState* observing_thread() {
  if (!is_op_gate_open()) return nullptr;
  ThreadState& thread = thread_state();
  if (thread.unobserved_depth > 0 || !(is_scanning_ops() || thread.has_unfinished_trace))
    return nullptr;
  // On the threads of torch's pool, an op is a part of the op that started them.
  if (!thread.is_outside_pool) thread.is_outside_pool = !at::in_parallel_region();
  return thread.is_outside_pool ? &thread : nullptr;
}

/// Spans one op. No fault of its own ever reaches the program.
class Observation {
 public:
  /// `call` has its operands.
  Observation(Call& call, ThreadState& thread)
      : call_(call), thread_(thread), hides_(call.op.custom ? 0 : 1) {
    thread.unobserved_depth += hides_;
    if (call.op.needs_preparing) begin();
  }
  ~Observation() { thread_.unobserved_depth -= hides_; }
  Observation(const Observation&) = delete;
  Observation& operator=(const Observation&) = delete;

  /// `call` now has its results too.
  void finish();
  [[gnu::cold]] void fail(const std::exception& error);

 private:
  void begin();

  Call& call_;
  ThreadState& thread_;
  int hides_;
};

}  // namespace torchblame::detail
