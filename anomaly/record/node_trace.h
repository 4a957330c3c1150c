#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>

#include "anomaly/base/frontend.h"
#include "anomaly/base/thread_state.h"
#include "anomaly/base/torch_compat.h"
#include "anomaly/stacks/context.h"
#include "anomaly/stacks/trace.h"

namespace torchblame::detail {

/// The metadata of every autograd node that is made while watching.
class NodeTrace final : public torch::autograd::AnomalyMetadata {
 public:
  NodeTrace();
  ~NodeTrace() override;
  NodeTrace(const NodeTrace&) = delete;
  NodeTrace& operator=(const NodeTrace&) = delete;

  /// Pooled: taking these from the heap between torch's own blocks costs more than the trace does.
  static void* operator new(std::size_t size);
  static void operator delete(void* block);

  void store_stack() override;
  void assign_parent(const NodePtr& parent) override;
  /// torch calls this for a node that has failed.
  void print_stack(const std::string& node_name) override;

  /// Null for a node that was made while watching was off.
  static NodeTrace* of(const Node& node);
  static std::int64_t live_count();
  bool is_freed() const { return freed_at.load(std::memory_order_relaxed) != 0; }
  /// Counts nodes whose `freed_at` has been set, once their backward pass is over.
  static void count_freed(std::int64_t nodes);
  static bool are_all_freed();

  /// Must stay first: `node.metadata` reads these words as if this were torch's own class.
  NodeSlots slots{};
  Lineage lineage;
  std::optional<std::int64_t> step;
  std::uint64_t made_at = 0;               ///< This was the latest tick then.
  std::atomic<std::uint64_t> freed_at{0};  ///< The backward call of this tick has run the node.
  std::atomic<std::uint32_t> failure{0};   ///< The number is 0 unless the node has failed.
  Trace freed_by;

 private:
  void descend_from(const NodePtr& parent);
};

/// Does for this thread's latest node what would have waited for the GIL. The op that follows a
/// node calls this, as torch holds no lock around an op. `op_has_node` says that the node is that
/// op's own. The result is the stack.
[[gnu::cold]] Trace finish_node_trace(bool op_has_node);

/// The whole stack of an op that is running. That takes no walk if the op `may_have_node`, which
/// has just been made on the same stack, nor in a backward pass. The next node or op replaces it.
const Trace& stack_of_op(bool may_have_node);

/// Says on which stack this thread runs the ops of a backward pass, and returns the earlier one.
Trace exchange_backward_stack(Trace stack);

struct NodeFailure {
  std::uint32_t number;  ///< The node that failed has this as its `failure`.
  std::string name;
  Lineage lineage;
  std::optional<std::int64_t> step;
  std::uint64_t made_at;
  Trace freed_by;
};

/// The node at which this thread's latest backward pass failed, once.
std::optional<NodeFailure> take_node_failure();

/// The node that has failed in a second run is to stand for the compiled one, which fails next.
void adopt_failure_of_second_run();

/// Where and when this thread is, for a value that is born now.
Context current_context(Trace live = Trace::capture());

/// For a thread that runs no node. A GPU's engine thread runs the callbacks at the end of a pass,
/// such as the one in which DDP copies its buckets back.
bool is_in_engine_callback(const ThreadState& thread);

/// These give a tensor's own node, without rebuilding that of a view as `grad_fn()` may.
const NodeTrace* node_behind(const at::Tensor& tensor);
Trace trace_of_node_behind(const at::Tensor& tensor);

/// The name that all nodes of this one's type have, or null. It lives for ever.
const std::string* fixed_name_of(const Node& node);

/// True for the node of a user's autograd Function.
bool is_custom_function(const Node& node);
/// The node of the Function that has returned a tensor or its base, if one has.
const NodeTrace* custom_function_behind(const at::Tensor& tensor);

/// The stack of the latest call of `backward` or `grad`. A device's nodes run on an engine thread,
/// which has no frames of its own to give to the nodes that it makes.
Trace backward_caller();
void set_backward_caller(Trace trace);

}  // namespace torchblame::detail
