#include "anomaly/death/examination.h"

#include <ATen/Parallel.h>
#include <unistd.h>

#include <array>

#include "anomaly/base/blocks.h"
#include "anomaly/base/own_record.h"
#include "anomaly/base/thread_state.h"
#include "anomaly/death/crashed_operands.h"
#include "anomaly/death/helpers.h"
#include "anomaly/death/native_crash.h"
#include "anomaly/record/node_trace.h"
#include "anomaly/stacks/sketch.h"
#include "anomaly/stall/size_origins.h"

namespace torchblame::detail {
namespace {

FrozenProgram frozen_program{};
const void* handler_context = nullptr;
const void* running_module = nullptr;
const void* forward_module = nullptr;

RecordedSignal& recorded_signal() {
  return own_record()->signal;
}

// A thread that has run no op has no state, and making that would allocate.
const Call* running_call() {
  const ThreadState* thread = PerThread<ThreadState>::instance;
  return thread == nullptr ? nullptr : thread->running_call;
}

void read_stack() {
  RecordedSignal& signal = recorded_signal();
  frozen_program.allow_walks();
  running_module = record_running_stack(signal.running);
  signal.is_compiled = running_call() != nullptr && running_call()->op.name == kCompiledGraph;
}

void read_node() {
  RecordedSignal& signal = recorded_signal();
  const NodePtr node = torch::autograd::get_current_node();
  if (!node) return;
  signal.in_backward = true;
  if (const NodeTrace* metadata = NodeTrace::of(*node))
    forward_module = record_stack(metadata->lineage.trace, signal.forward);
}

// A node that is written in Python would take the GIL to tell its name.
void read_node_name() {
  const NodePtr node = torch::autograd::get_current_node();
  if (node && !is_custom_function(*node)) recorded_signal().node.set(node->name());
}

void read_native_frames() {
  recorded_signal().is_parallel = at::in_parallel_region();
  record_native_frames(recorded_signal(), handler_context);
}

void read_names() {
  RecordedSignal& signal = recorded_signal();
  if (const auto index = frozen_program.dataset_index()) {
    signal.sample = *index;
    signal.has_sample = true;
  }
  for (auto [stack, module] :
       {std::pair(&signal.running, running_module), std::pair(&signal.forward, forward_module)})
    stack->has_module = module != nullptr && frozen_program.name_module(module, stack->module);
}

void read_step() {
  if (const auto step = current_step()) {
    recorded_signal().step = *step;
    recorded_signal().has_step = true;
  }
}

void read_operands() {
  if (recorded_signal().is_of_crash && running_call() != nullptr)
    record_operands(*running_call(), recorded_signal());
}

void read_makers() {
  record_makers(recorded_signal());
}

void read_exception() {
  record_uncaught_exception(recorded_signal());
}

}  // namespace

void set_frozen_program(FrozenProgram program) {
  frozen_program = program;
}

// The stages that allocate come last, as the crash may have been inside `malloc`. The unwinder may
// crash on a spoilt stack, and its second stage then keeps what the first has found.
void examine_crash(const void* context, double deadline) {
  static constexpr auto kStages = std::to_array<Stage>({{read_stack},
                                                        {read_node},
                                                        {read_native_frames, false},
                                                        {read_native_frames, false},
                                                        {read_names},
                                                        {read_step},
                                                        {read_node_name},
                                                        {read_operands},
                                                        {read_makers},
                                                        {read_exception},
                                                        {record_size_origins}});
  handler_context = context;
  recorded_signal().thread = thread_id();
  recorded_signal().is_of_crash = true;
  run_in_copy(kStages, deadline);
}

void examine_bystander(bool has_started_op, double deadline) {
  static constexpr auto kStages = std::to_array<Stage>({{read_stack},
                                                        {read_node},
                                                        {read_names},
                                                        {read_step},
                                                        {read_node_name},
                                                        {read_operands},
                                                        {read_makers}});
  recorded_signal().thread = thread_id();
  recorded_signal().is_of_crash = has_started_op;
  run_in_copy(kStages, deadline);
}

}  // namespace torchblame::detail
