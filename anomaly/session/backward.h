#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "anomaly/base/progress.h"
#include "anomaly/base/thread_state.h"
#include "anomaly/graph/nodes.h"
#include "anomaly/session/verdict.h"

namespace torchblame::detail {

/// One call of `backward` or `grad`, at whose entry and return harm is looked for.
class BackwardCall {
 public:
  explicit BackwardCall(BackwardRequest request) : request_(std::move(request)) {}
  ~BackwardCall() { stop_running(); }
  BackwardCall(const BackwardCall&) = delete;
  BackwardCall& operator=(const BackwardCall&) = delete;

  /// These two may throw an alarm.
  void enter();
  void leave(std::span<const at::Tensor> results);

  /// True while any thread is between the two.
  static bool is_any_running();

  const BackwardRequest& request() const { return request_; }
  const Trace& trace() const { return trace_; }

 private:
  void look_before();
  void look_after(std::span<const at::Tensor> results);
  void stop_running();
  void log_return(std::span<const at::Tensor> results);
  void walk_graph();

  BackwardRequest request_;
  Trace trace_;
  Trace outer_stack_;
  bool is_nested_ = false;
  bool needs_leaves_ = false;
  std::int64_t freed_nodes_ = 0;
  std::vector<at::Tensor> leaves_;
  std::shared_ptr<Verdict> verdict_;  ///< This is null if nobody looks for harm in this call.
  std::optional<Nested> running_;
  std::optional<CountedPass> counted_;
};

}  // namespace torchblame::detail
