#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "anomaly/base/batch.h"
#include "anomaly/stacks/trace.h"
#include "exceptions/report/second_run.h"

namespace torchblame::detail {

/// Where a node was made. A node made in backward has a parent: the node that was running then.
struct Lineage {
  Trace trace;
  std::shared_ptr<const Lineage> parent;
};

/// Where and when an op ran.
struct Context {
  Trace live;  ///< The stack of the thread that ran the op.
  bool in_backward = false;
  bool in_counted_pass = false;            ///< This is false in a call of `grad` that stands alone.
  std::optional<SecondRunEnd> second_run;  ///< This is about the compiled graph that was running.
  Lineage node;                  ///< In backward, this says where the running node was made.
  std::string_view node_name;    ///< These two names live for ever.
  std::string_view scripted_op;  ///< If that node is TorchScript's, it was differentiating this op.
  std::uint64_t node_sequence = 0;
  std::optional<std::int64_t> step;
  std::int64_t backward_calls = 0;  ///< This many had begun in the run by then.
  std::int64_t optimizer_steps = 0;
  std::uint64_t tick = 0;  ///< An op that is in the log has the same there.
  std::shared_ptr<const Batch> batch;

  bool is_scripted() const { return node_name.ends_with("DifferentiableGraphBackward"); }
  /// The hash is the same for ops that run from the same stack, for nodes made on the same stack.
  std::uint64_t stacks_hash() const { return live.hash() + (3 * node.trace.hash()); }
};

}  // namespace torchblame::detail
