#include "anomaly/record/node_trace.h"

#include <ATen/SequenceNumber.h>
#include <c10/core/GradMode.h>
#include <c10/util/Exception.h>
#include <torch/csrc/autograd/variable.h>

#include <set>
#include <typeinfo>
#include <utility>
#include <vector>

#include "anomaly/base/addresses.h"
#include "anomaly/base/blocks.h"
#include "anomaly/base/progress.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/base/switches.h"
#include "anomaly/base/thread_state.h"
#include "anomaly/base/torch_compat.h"
#include "anomaly/record/scripted.h"
#include "anomaly/record/second_run.h"
#include "exceptions/report/text.h"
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
      is_seeking_findings() && !is_in_backward_pass())
    thread.surveying = Surveying::Ops;
}

struct KnownStacks {
  Trace latest;
  bool is_of_node = false;  // A node has walked the latest stack, and no op has asked since.
  Trace of_backward;
};

const std::string& interned(std::string name) {
  struct Names : std::set<std::string> {};
  return *Locked<Names>()->insert(std::move(name)).first;
}

struct NodeType {
  const std::type_info* type = nullptr;
  const std::string* name = nullptr;  // This is null unless all nodes of the type have the same.
  bool is_custom = false;
};

struct NodeTypes : std::array<NodeType, 128> {};

[[gnu::noinline, gnu::cold]] NodeType describe_type(const Node& node) {
  const std::string_view mangled = typeid(node).name();
  const bool is_built_in =
      contains_any(mangled, {"autograd9generated", "AccumulateGrad", "CopySlices"});
  return {&typeid(node), is_built_in ? &interned(node.name()) : nullptr,
          contains_any(mangled, {"PyNode", "CppNode"})};
}

// torch builds a node's name anew each time that it is asked.
const NodeType& type_of(const Node& node) {
  const auto pair =
      std::span(per_thread<NodeTypes>()).subspan(2 * hash_address<6>(&typeid(node)), 2);
  if (pair[1].type == &typeid(node)) return pair[1];
  if (pair[0].type != &typeid(node)) pair[1] = std::exchange(pair[0], describe_type(node));
  return pair[0];
}

bool is_outside_second_run(const NodePtr& node) {
  const SecondRun* second = thread_state().second_run;
  return second != nullptr && second->is_outer_node(node);
}

struct OwnFailure {
  std::optional<NodeFailure> failure;
};

struct SecondRunFailure : OwnFailure {
  bool is_adopted = false;
};

// A device's nodes run on an engine thread, which cannot tell who called backward.
struct EngineThreadFailure : OwnFailure {};

struct BackwardCaller {
  Trace trace;
};

}  // namespace

[[gnu::hot, gnu::flatten]] NodeTrace::NodeTrace() {
  frontend().attach(slots);
  node_counts.fetch_add(1, std::memory_order_relaxed);
}

[[gnu::hot, gnu::flatten]] NodeTrace::~NodeTrace() {
  node_counts.fetch_sub(is_freed() ? kOneFreed + 1 : 1, std::memory_order_relaxed);
  frontend().detach(slots);
}

[[gnu::hot]] void* NodeTrace::operator new(std::size_t size) {
  auto& spare = per_thread<SpareBlocks>();
  if (spare.empty()) return allocate_record(size);
  void* block = spare.back();
  spare.pop_back();
  // A spare block was last used a step ago, and the next node would have to wait for it.
  if (!spare.empty()) __builtin_prefetch(spare.back(), 1);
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
  auto& known = per_thread<KnownStacks>();
  if (known.latest != lineage.trace) known.latest = lineage.trace;
  known.is_of_node = true;
  ThreadState& thread = thread_state();
  if (captured.needs_capture || captured.is_missing) [[unlikely]]
    thread.set_unfinished_trace(true);
  step = current_step();
  thread.is_updating = thread.backward_depth > 0;  // Even if a step has ended in an exception.
  made_at = latest_tick();
  if (thread.surveying >= Surveying::AtNextNode) [[unlikely]]
    survey_node(thread);
  if (torch_switch().enabled) frontend().mirror_stack(slots);
}

[[gnu::hot]] void NodeTrace::assign_parent(const NodePtr& parent) {
  if (parent) descend_from(parent);
}

[[gnu::noinline]] void NodeTrace::descend_from(const NodePtr& parent) {
  if (is_outside_second_run(parent)) return;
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
  NodeFailure record{failure, node_name, lineage, step, made_at, freed_by};
  const SecondRunFailure inner = std::exchange(per_thread<SecondRunFailure>(), {});
  if (inner.is_adopted && inner.failure) {
    record.name = inner.failure->name;
    record.lineage = inner.failure->lineage;
  }
  if (thread_state().second_run != nullptr) {
    per_thread<SecondRunFailure>().failure = std::move(record);
  } else if (thread_state().backward_depth > 0) {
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

Trace finish_node_trace(bool op_has_node) {
  thread_state().set_unfinished_trace(false);
  const Trace placeholder = std::exchange(per_thread<Placeholder>().trace, {});
  Trace stack = Trace::capture();
  if (placeholder && op_has_node) placeholder.fill_placeholder(stack);
  return stack;
}

[[gnu::hot]] const Trace& stack_of_op(bool may_have_node) {
  auto& known = per_thread<KnownStacks>();
  // Some nodes are followed by no op, and their stacks must not go to an op on a later line.
  if (std::exchange(known.is_of_node, false) && may_have_node &&
      known.latest.is_running().value_or(true))
    return known.latest;
  if (known.of_backward.is_running() == true) return known.of_backward;
  return known.latest = Trace::capture();
}

Trace exchange_backward_stack(Trace stack) {
  return std::exchange(per_thread<KnownStacks>().of_backward, std::move(stack));
}

std::optional<NodeFailure> take_node_failure() {
  if (auto own = std::exchange(per_thread<OwnFailure>().failure, std::nullopt)) return own;
  return std::exchange(Locked<EngineThreadFailure>()->failure, std::nullopt);
}

void adopt_failure_of_second_run() {
  per_thread<SecondRunFailure>().is_adopted = true;
}

bool is_in_engine_callback(const ThreadState& thread) {
  return thread.second_run == nullptr && is_in_backward_pass();
}

Context current_context(Trace live) {
  const ThreadState& thread = thread_state();
  Context context;
  context.live = std::move(live);
  context.step = current_step();
  context.batch = thread.batch;
  context.tick = thread.observed_op != 0 ? thread.observed_op : next_tick();
  const Progress progress = run_progress();
  context.backward_calls = progress.backward_calls;
  context.optimizer_steps = progress.optimizer_steps;
  context.in_backward = thread.backward_depth > 0;
  if (const NodePtr node = torch::autograd::get_current_node();
      node && !is_outside_second_run(node)) {
    context.in_backward = true;
    const std::string* name = fixed_name_of(*node);
    context.node_name = name != nullptr ? *name : interned(node->name());
    if (context.is_scripted()) context.scripted_op = interned(scripted_derivative());
    context.node_sequence = node->sequence_nr();
    if (const NodeTrace* metadata = NodeTrace::of(*node)) {
      context.node = metadata->lineage;
      if (!context.step) context.step = metadata->step;
    }
  } else if (!node && !context.in_backward) {
    context.in_backward = is_in_engine_callback(thread);
  }
  context.in_counted_pass = context.in_backward && CountedPass::is_any_running();
  context.second_run = thread.second_run_end;
  if (thread.second_run != nullptr) thread.second_run->backdate(context);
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

const std::string* fixed_name_of(const Node& node) {
  return type_of(node).name;
}

bool is_custom_function(const Node& node) {
  return type_of(node).is_custom;
}

// `grad_fn()` would rebuild the node of a view.
const NodeTrace* custom_function_behind(const at::Tensor& tensor) {
  using torch::autograd::DifferentiableViewMeta;
  const auto* meta =
      static_cast<torch::autograd::AutogradMeta*>(tensor.unsafeGetTensorImpl()->autograd_meta());
  if (meta == nullptr) return nullptr;
  if (const auto* view =
          meta->is_view_ ? static_cast<const DifferentiableViewMeta*>(meta) : nullptr;
      view != nullptr && view->has_bw_view())
    meta = torch::autograd::impl::get_autograd_meta(view->get_backward_view().base_);
  return meta != nullptr && meta->grad_fn_ && is_custom_function(*meta->grad_fn_)
             ? NodeTrace::of(*meta->grad_fn_)
             : nullptr;
}

Trace backward_caller() {
  return Locked<BackwardCaller>()->trace;
}

void set_backward_caller(Trace trace) {
  Locked<BackwardCaller>()->trace = std::move(trace);
}

}  // namespace torchblame::detail
