#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "anomaly/alarms/bad_step.h"
#include "anomaly/autograd/backward_request.h"
#include "anomaly/session/gradients.h"
#include "anomaly/stacks/trace.h"

namespace torchblame::detail {

/// Looks at the loss and the gradients of one call of `backward` or `grad`, and deals with harm in
/// them as the policy says. Each function may throw an alarm.
class Verdict {
 public:
  Verdict(std::shared_ptr<Policy> policy, const BackwardRequest& request, const Trace& call);

  void before_pass();
  void after_pass(std::span<const at::Tensor> leaves, std::span<const at::Tensor> results);

 private:
  void find_losses(std::vector<at::Tensor> unscaled);
  void find_loss_of_native_call();
  void judge_losses(const Inspection& inspection);
  void judge_gradients(const Inspection& inspection, std::size_t first);
  bool defers(const Harm& harm);
  bool has_empty_batch(const Harm& harm) const;
  Harm completed(Harm harm) const;
  void sound(Harm harm, const Inspection* inspection);

  std::shared_ptr<Policy> policy_;
  const BackwardRequest& request_;
  std::uint64_t call_site_;
  std::uint64_t entered_at_;
  bool is_bad_ = false;
  bool has_sounded_ = false;
  at::Tensor scale_;                ///< It is a `GradScaler`'s, if the gradients are scaled.
  std::vector<at::Tensor> losses_;  ///< These have not been judged yet.
  Gradients gradients_;
  std::optional<BadStep> to_hold_;
};

}  // namespace torchblame::detail
