#pragma once

#include <ATen/Parallel.h>
#include <c10/core/GradMode.h>

#include <exception>
#include <span>

#include "anomaly/base/switches.h"
#include "anomaly/base/thread_state.h"
#include "anomaly/base/torch_compat.h"
#include "anomaly/ops/call.h"
#include "anomaly/record/arguments.h"
#include "anomaly/record/running_op.h"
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
/// not compute with. It may where gradients are on, as under `create_graph`.
inline bool may_make_operands(const ThreadState& thread) {
  return !thread.is_updating || c10::GradMode::is_enabled();
}

/// The thread on which a GPU's nodes run is in a backward pass, although it has not called one.
inline bool is_on_engine_thread() {
  return !c10::GradMode::is_enabled() && is_in_backward_pass();
}

/// Spans one op. No fault of its own ever reaches the program.
class Observation {
 public:
  /// `call` has its operands. This throws only an alarm that an optimizer's step has put off, or to
  /// stop a second run.
  Observation(Call& call, ThreadState& thread)
      : call_(call), thread_(thread), hides_(call.op.custom ? 0 : 1) {
    if (thread.ops_near_large_tensor > 0) [[unlikely]]
      sweep_before_op();
    if (call.op.needs_preparing) begin();
    thread.unobserved_depth += hides_;
    if (thread.recorded != nullptr) outer_call_ = note_running_op(call, thread);
  }
  ~Observation() {
    thread_.unobserved_depth -= hides_;
    if (thread_.recorded != nullptr) note_finished_op(outer_call_, thread_);
  }
  Observation(const Observation&) = delete;
  Observation& operator=(const Observation&) = delete;

  /// Once `call` has its results too, one of the two functions below must be called. This says if
  /// that is the second, which is when the op may need a full record.
  bool needs_arguments() const {
    return is_cpu_journaled() || call_.touches_device() || thread_.surveying == Surveying::Ops ||
           thread_.second_run != nullptr;
  }
  void finish();
  /// `unheld` are operands that the call has not kept alive.
  void finish(const Arguments& arguments, std::span<const WeakView> unheld = {});
  [[gnu::cold]] void fail(const std::exception& error);

 private:
  void begin();
  [[gnu::noinline, gnu::cold]] void sweep_before_op();
  [[gnu::noinline, gnu::cold]] bool log_in_second_run(const Arguments& arguments);
  template <class Log>
  void observe(Log log);
  void count_new_bytes(bool is_forward);

  Call& call_;
  ThreadState& thread_;
  int hides_;
  const Call* outer_call_ = nullptr;
};

}  // namespace torchblame::detail
