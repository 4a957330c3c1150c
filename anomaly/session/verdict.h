#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "anomaly/alarms/bad_step.h"
#include "anomaly/graph/nodes.h"
#include "anomaly/session/gradients.h"
#include "anomaly/stacks/trace.h"

namespace torchblame::detail {

/// Looks at the loss and the gradients of one call of `backward` or `grad`, and deals with harm in
/// them as the policy says. Each function may throw an alarm.
class Verdict : public std::enable_shared_from_this<Verdict> {
 public:
  Verdict(std::shared_ptr<Policy> policy, const BackwardRequest& request, const Trace& call);

  void before_pass(const BackwardRequest& request);
  /// On a GPU this only starts the scans, if an optimizer is going to wait for them.
  void after_pass(std::span<const at::Tensor> leaves, Gradients gradients);

 private:
  void find_losses(const BackwardRequest& request, std::vector<at::Tensor> unscaled);
  bool may_be_put_off() const;
  void put_off_conclusion();
  bool add_sent_gradients(Inspection& inspection) const;
  void conclude();
  Harm harm_here(const BadTensor& bad, Harmed subject, FoundAt found_at) const;
  void find_loss_of_native_call();
  void judge_losses(const Inspection& inspection, std::size_t count);
  void judge_gradients(const Inspection& inspection, std::size_t first);
  bool defers(const Harm& harm);
  bool has_empty_batch(const Harm& harm) const;
  Harm completed(Harm harm) const;
  void sound(Harm harm, const Inspection* inspection);

  std::shared_ptr<Policy> policy_;
  std::vector<Edge> roots_;
  bool accumulates_;
  bool is_native_;  ///< The engine was called from C++, and has been given no outputs.
  bool starts_from_gradients_;
  std::uint64_t call_site_;
  std::int64_t number_ = 0;  // The loss of a GPU is read only after later calls have begun.
  std::shared_ptr<const Batch> batch_;
  std::uint64_t entered_at_;
  std::uint64_t left_at_ = 0;
  std::optional<Context> where_;  ///< This is set if the conclusion has been put off.
  std::optional<PendingInspection> inspection_;
  std::size_t loss_count_ = 0;
  bool is_bad_ = false;
  bool has_sounded_ = false;
  bool has_shards_ = false;
  bool is_overflow_routine_ = false;
  bool was_batch_empty_ = false;  ///< A late conclusion may find the graph gone.
  at::Tensor scale_;              ///< The scale is a `GradScaler`'s, if the gradients are scaled.
  ScalerStep scaler_step_;
  std::vector<at::Tensor> losses_;  ///< These have not been scanned yet.
  std::vector<at::Tensor> inputs_;  ///< The inputs are those of a call of `grad`.
  Gradients gradients_;
  /// This stands for them while a late conclusion runs.
  const WeakGradients* weak_gradients_ = nullptr;
  std::optional<BadStep> to_hold_;
};

}  // namespace torchblame::detail
