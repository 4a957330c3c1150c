#include "anomaly/autograd/node_trace.h"

#include <ATen/SequenceNumber.h>
#include <c10/core/GradMode.h>
#include <c10/util/Exception.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include <typeinfo>
#include <utility>
#include <vector>

#include "anomaly/autograd/scripted.h"
#include "anomaly/base/blocks.h"
#include "anomaly/base/progress.h"
#include "anomaly/base/switches.h"
#include "anomaly/base/thread_state.h"
#include "anomaly/stacks/backward_caller.h"
#include "exceptions/shared_state.h"
#include "exceptions/text.h"
#include "exceptions/wording/words.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxSpareBlocks = 8192;
constexpr std::int64_t kOneFreed = std::int64_t{1} << 32;

// The living nodes in the low half, and the freed ones among them in the high half.
std::atomic<std::int64_t> node_counts{0};

struct SpareBlocks : std::vector<void*> {
  ~SpareBlocks() {
    for (void* block : *this) free_record(block, sizeof(NodeTrace));
  }
};

// Where frames cannot be walked without the GIL, a node gets its trace from the op that it is made
// for.
struct Placeholder {
  Trace trace;
  std::uint64_t sequence = 0;
};

// The nodes of an op's leaves have no number of their own, and so share that op's trace.
[[gnu::noinline, gnu::cold]] Trace placeholder_for_node() {
  auto& latest = per_thread<Placeholder>();
  const std::uint64_t sequence = at::sequence_number::peek();
  if (!latest.trace || latest.sequence != sequence) latest = {Trace::placeholder(), sequence};
  return latest.trace;
}

// A custom Function makes its node before it switches gradients off for its own `forward`.
[[gnu::noinline, gnu::cold]] void survey_node(ThreadState& thread) {
  thread.was_grad_on_at_node = c10::GradMode::is_enabled();
  if (thread.surveying == Surveying::AtNextNode && thread.was_grad_on_at_node &&
      is_seeking_findings() && torch::autograd::get_current_graph_task_id() == -1)
    thread.surveying = Surveying::Ops;
}

struct OwnFailure {
  std::optional<NodeFailure> failure;
};

// A device's nodes run on an engine thread, which cannot tell who called backward.
struct EngineThreadFailure : OwnFailure {};

}  // namespace

[[gnu::hot, gnu::flatten]] NodeTrace::NodeTrace() {
  frontend().attach(slots);
  node_counts.fetch_add(1, std::memory_order_relaxed);
}

[[gnu::hot, gnu::flatten]] NodeTrace::~NodeTrace() {
  node_counts.fetch_sub(freed.load(std::memory_order_relaxed) ? kOneFreed + 1 : 1,
                        std::memory_order_relaxed);
  frontend().detach(slots);
}

[[gnu::hot]] void* NodeTrace::operator new(std::size_t size) {
  auto& spare = per_thread<SpareBlocks>();
  if (spare.empty()) return allocate_record(size);
  void* block = spare.back();
  spare.pop_back();
  return block;
}

[[gnu::hot]] void NodeTrace::operator delete(void* block) {
  auto& spare = per_thread<SpareBlocks>();
  if (spare.size() < kMaxSpareBlocks) return spare.push_back(block);
  free_record(block, sizeof(NodeTrace));
}

[[gnu::hot, gnu::flatten]] void NodeTrace::store_stack() {
  Trace::OfNode captured = Trace::capture_for_node();
  lineage.trace = captured.is_missing ? placeholder_for_node() : std::move(captured.trace);
  ThreadState& thread = thread_state();
  if (captured.needs_capture || captured.is_missing) [[unlikely]]
    thread.set_unfinished_trace(true);
  step = current_step();
  thread.is_updating = thread.backward_depth > 0;  // Even if a step has ended in an exception.
  writes_before = write_count();
  if (thread.surveying >= Surveying::AtNextNode) [[unlikely]]
    survey_node(thread);
  if (torch_switch().enabled) frontend().mirror_stack(slots);
}

[[gnu::hot]] void NodeTrace::assign_parent(const NodePtr& parent) {
  if (parent) descend_from(parent);
}

[[gnu::noinline]] void NodeTrace::descend_from(const NodePtr& parent) {
  if (!lineage.trace) lineage.trace = backward_caller();
  if (const NodeTrace* known = of(*parent)) {
    lineage.parent = std::make_shared<const Lineage>(known->lineage);
  }
  if (torch_switch().enabled) frontend().mirror_parent(slots, parent);
}

void NodeTrace::print_stack(const std::string& node_name) {
  if (!is_tracing_nodes()) {  // The node has outlived its scope, and torch's own mode is on.
    TORCH_WARN(forward_call_text(node_name, lineage.trace.resolve()));
    return;
  }
  failure = static_cast<std::uint32_t>(next_tick());
  NodeFailure record{failure, node_name, lineage, step, writes_before, freed_by};
  if (thread_state().backward_depth > 0) {
    per_thread<OwnFailure>().failure = std::move(record);
  } else {
    Locked<EngineThreadFailure>()->failure = std::move(record);
  }
}

NodeTrace* NodeTrace::of(const Node& node) {
  auto* metadata = existing_metadata(node);
  return metadata != nullptr && typeid(*metadata) == typeid(NodeTrace)
             ? static_cast<NodeTrace*>(metadata)
             : nullptr;
}

std::int64_t NodeTrace::live_count() {
  return node_counts.load(std::memory_order_relaxed) & (kOneFreed - 1);
}

void NodeTrace::count_freed(std::int64_t nodes) {
  node_counts.fetch_add(nodes * kOneFreed, std::memory_order_relaxed);
}

bool NodeTrace::are_all_freed() {
  const std::int64_t counts = node_counts.load(std::memory_order_relaxed);
  return (counts >> 32) == (counts & (kOneFreed - 1));
}

void finish_node_trace(bool op_has_node) {
  thread_state().set_unfinished_trace(false);
  const Trace placeholder = std::exchange(per_thread<Placeholder>().trace, {});
  const Trace stack = Trace::capture();
  if (placeholder && op_has_node) placeholder.fill_placeholder(stack);
}

std::optional<NodeFailure> take_node_failure() {
  if (auto own = std::exchange(per_thread<OwnFailure>().failure, std::nullopt)) return own;
  return std::exchange(Locked<EngineThreadFailure>()->failure, std::nullopt);
}

Context current_context() {
  const ThreadState& thread = thread_state();
  Context context;
  context.live = Trace::capture();
  context.step = current_step();
  context.batch = thread.batch;
  context.makings = making_count();
  const Progress progress = run_progress();
  context.backward_calls = progress.backward_calls;
  context.optimizer_steps = progress.optimizer_steps;
  context.in_backward = thread.backward_depth > 0;
  if (const NodePtr node = torch::autograd::get_current_node()) {
    context.in_backward = true;
    context.node_name = node->name();
    if (context.node_name.ends_with("DifferentiableGraphBackward"))
      context.scripted_op = scripted_derivative();
    context.node_sequence = node->sequence_nr();
    if (const NodeTrace* metadata = NodeTrace::of(*node)) {
      context.node = metadata->lineage;
      if (!context.step) context.step = metadata->step;
    }
  }
  return context;
}

const NodeTrace* node_behind(const at::Tensor& tensor) {
  const auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
  return meta != nullptr && meta->grad_fn_ ? NodeTrace::of(*meta->grad_fn_) : nullptr;
}

Trace trace_of_node_behind(const at::Tensor& tensor) {
  const NodeTrace* metadata = node_behind(tensor);
  return metadata == nullptr ? Trace() : metadata->lineage.trace;
}

bool is_custom_function(const Node& node) {
  return contains_any(typeid(node).name(), {"PyNode", "CppNode"});
}

}  // namespace torchblame::detail
