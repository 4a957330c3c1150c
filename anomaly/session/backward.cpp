#include "anomaly/session/backward.h"

#include <c10/util/flat_hash_map.h>

#include <atomic>
#include <utility>

#include "anomaly/alarms/deliver.h"
#include "anomaly/alarms/queued.h"
#include "anomaly/base/progress.h"
#include "anomaly/base/shield.h"
#include "anomaly/base/switches.h"
#include "anomaly/base/torch_compat.h"
#include "anomaly/graph/survey.h"
#include "anomaly/nonfinite/marks.h"
#include "anomaly/record/lines.h"
#include "anomaly/record/node_trace.h"
#include "anomaly/record/running_op.h"
#include "anomaly/session/gradients.h"
#include "anomaly/session/surveys.h"

namespace torchblame::detail {
namespace {

std::atomic<int> running_calls{0};

[[maybe_unused]] const bool forgets_other_threads_calls = on_fork([] {
  const ThreadState* thread = PerThread<ThreadState>::instance;
  running_calls = thread == nullptr ? 0 : thread->backward_depth;
});

}  // namespace

bool BackwardCall::is_any_running() {
  return running_calls > 0;
}

void BackwardCall::enter() {
  if (!shielded("backward", [&] { look_before(); })) verdict_.reset();
  running_.emplace(thread_state().backward_depth);
  ++running_calls;
  record_progress();
  if (verdict_ && request_.accumulates) counted_.emplace();
  outer_stack_ = exchange_backward_stack(trace_);
  thread_state().is_updating = true;
}

void BackwardCall::look_before() {
  restore_torch_flag();
  take_node_failure();  // That was an earlier call's.
  is_nested_ = is_in_backward_pass();
  std::shared_ptr<Policy> policy = active_policy();
  needs_leaves_ = policy && request_.accumulates;
  trace_ = Trace::capture();
  if (!is_nested_) {
    set_backward_caller(trace_);
    if (own_job() != nullptr) {
      follow_this_thread();
      if (thread_state().counts_lines) count_line(trace_);
    }
    deliver_failed_checks(false);
    if (policy) {
      verdict_ = std::make_shared<Verdict>(std::move(policy), request_, trace_);
      verdict_->before_pass(request_);
    }
  }
  walk_graph();
  if (verdict_ && request_.accumulates)
    survey([&](Surveyor& surveyor) { surveyor.before_pass(leaves_); });
}

void BackwardCall::stop_running() {
  NodeTrace::count_freed(std::exchange(freed_nodes_, 0));
  if (!running_) return;
  running_.reset();
  --running_calls;
  counted_.reset();
  exchange_backward_stack(std::move(outer_stack_));
  thread_state().is_updating = is_nested_;
}

void BackwardCall::leave(std::span<const at::Tensor> results) {
  stop_running();
  shielded("backward", [&] { look_after(results); });
}

void BackwardCall::look_after(std::span<const at::Tensor> results) {
  if (is_scanning_ops() && !is_nested_) log_return(results);
  if (is_nested_) {
    if (needs_leaves_) note_nested_leaves(leaves_);
    return;
  }
  if (verdict_) {
    Gradients gradients = gather_gradients(leaves_, results);
    survey([&](Surveyor& surveyor) {
      surveyor.after_pass(request_, trace_, gradients.weights, gradients.values);
    });
    verdict_->after_pass(leaves_, std::move(gradients));
    prune_marks();
    if (request_.accumulates) thread_state().batch = nullptr;
  }
  deliver_queued(false);
  deliver_surveyed();
}

// The ops of the pass are not followed, so what `grad` returns without a graph is cut here.
void BackwardCall::log_return(std::span<const at::Tensor> results) {
  static const OpInfo& op = pseudo_op(kBackwardCall);
  Call call(op);
  call.stack = trace_;
  for (const at::Tensor& result : results) {
    if (result.defined() && !result.requires_grad()) call.add_result(result);
  }
  if (!call.results.empty() && !request_.outputs.empty()) call.add(0, request_.outputs[0]);
  log_and_survey(call, thread_state());
  sweep_pins(SIZE_MAX);
}

void BackwardCall::walk_graph() {
  const bool marks_freed = is_tracing_nodes() && !request_.keep_graph;
  if (!marks_freed && !needs_leaves_) return;
  const std::uint64_t now = next_tick();
  ska::flat_hash_set<const Node*> seen;
  // The tick in a node tells that this walk has been there, so most nodes need no entry in the set.
  const auto mark_if_new = [&](const NodePtr& node) {
    NodeTrace* metadata = marks_freed ? NodeTrace::of(*node) : nullptr;
    std::uint64_t freed_at = 0;
    if (metadata == nullptr ||
        !metadata->freed_at.compare_exchange_strong(freed_at, now, std::memory_order_relaxed))
      return freed_at != now && seen.insert(node.get()).second;
    metadata->freed_by = trace_;
    ++freed_nodes_;
    return true;
  };
  const auto note_leaf = [&](const NodePtr& node) {
    if (const at::Tensor* leaf = needs_leaves_ ? leaf_of(*node) : nullptr) leaves_.push_back(*leaf);
  };
  if (request_.wanted.empty()) return walk_nodes(request_.roots, mark_if_new, note_leaf);
  each_node(request_.roots, request_.wanted, [&](const NodePtr& node) {
    if (mark_if_new(node)) note_leaf(node);
  });
}

}  // namespace torchblame::detail
