#pragma once

#include <ATen/Parallel.h>

#include <exception>
#include <span>

#include <c10/core/GradMode.h>
#include "anomaly/base/switches.h"
#include "anomaly/base/thread_state.h"
#include "anomaly/makers/record.h"
#include "anomaly/ops/call.h"
#include "anomaly/tensors/weak_view.h"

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

/// False for the ops of a backward pass or of an optimizer's step, whose results the program does
/// not compute with.
inline bool may_make_operands(const ThreadState& thread) {
  return !thread.is_updating || c10::GradMode::is_enabled();
}

/// Spans one op. No fault of its own ever reaches the program.
class Observation {
 public:
  /// `call` has its operands. This throws only an alarm that an optimizer's step has put off.
  Observation(Call& call, ThreadState& thread)
      : call_(call), thread_(thread), hides_(call.op.custom ? 0 : 1) {
    if (thread.ops_near_large_tensor > 0) [[unlikely]]
      sweep_before_op(thread);
    if (call.op.needs_preparing) begin();
    thread.unobserved_depth += hides_;
  }
  ~Observation() { thread_.unobserved_depth -= hides_; }
  Observation(const Observation&) = delete;
  Observation& operator=(const Observation&) = delete;

  /// `call` now has its results too. If the result is true, the caller must go on to `write_down`.
  [[nodiscard]] bool finish();
  /// See `Entry::arguments`.
  void write_down(std::span<c10::IValue> arguments, std::span<const WeakView> unheld = {});
  [[gnu::cold]] void fail(const std::exception& error);

 private:
  void begin();

  Call& call_;
  ThreadState& thread_;
  int hides_;
};

}  // namespace torchblame::detail
