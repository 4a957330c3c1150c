#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "anomaly/alarms/alarms.h"
#include "anomaly/autograd/backward_request.h"
#include "anomaly/base/thread_state.h"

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

  const BackwardRequest& request() const { return request_; }
  const Trace& trace() const { return trace_; }

 private:
  void stop_running();
  void find_losses(std::vector<at::Tensor> unscaled);
  void find_loss_of_native_call();
  void walk_graph();
  void judge_losses(const Inspection& inspection);
  void judge_gradients(std::span<const at::Tensor> results);
  bool forgives(const Harm& harm);
  void sound(Harm harm);

  BackwardRequest request_;
  std::shared_ptr<Policy> policy_;
  Trace trace_;
  bool is_nested_ = false;
  bool is_bad_ = false;
  bool has_sounded_ = false;
  std::int64_t freed_nodes_ = 0;
  at::Tensor scale_;                ///< A `GradScaler`'s, if the gradients are scaled.
  std::vector<at::Tensor> losses_;  ///< Not judged yet.
  std::vector<at::Tensor> leaves_;
  std::vector<at::Tensor> spoiled_;         ///< The leaves whose gradient is not finite.
  std::vector<at::Tensor> spoiled_nested_;  ///< The bad gradients of nested passes.
  std::optional<Nested> running_;
};

/// Judges a loss that a replayed step returns, unless a backward pass has been run from it.
void check_pending_loss(const at::Tensor& loss);

}  // namespace torchblame::detail
