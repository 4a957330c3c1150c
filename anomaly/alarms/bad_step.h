#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "anomaly/alarms/loss_scaling.h"
#include "anomaly/alarms/policy.h"
#include "anomaly/alarms/rebinding.h"
#include "anomaly/alarms/recovery.h"
#include "anomaly/explain/harm.h"

namespace torchblame::detail {

/// A call of `backward` or `grad` that has met a bad loss or has left bad gradients, with what it
/// takes to see later what the program has done about that. It keeps no tensor alive.
class BadStep {
 public:
  /// The call began at the tick `entered_at`, and the one before it had ended at `since`.
  BadStep(std::shared_ptr<Policy> policy, Harm harm, std::uint64_t since, std::uint64_t entered_at);

  /// Takes note of a call's outcome: of its own, or of a later one that adds to the same gradients.
  void add_gradients(std::span<const at::Tensor> gradients, const Inspection& inspection,
                     std::uint64_t left_at);
  void absorb(BadStep later);
  /// A healthy call has carried this one's gradients on to further weights.
  void carry_on(std::span<const at::Tensor> weights, std::span<const at::Tensor> gradients);

  bool is_of_backward() const { return harm.facts.subject != Harmed::GradResult; }
  bool had_bad_gradients() const { return had_bad_gradients_; }
  bool has_origin(const Origin& origin) const;
  bool shares_origin_with(const BadStep& other) const;
  bool concerns_any(std::span<const at::Tensor> weights) const;
  /// The leaves that a step may yet damage. An input that was bad from the start is none of them.
  std::vector<at::Tensor> intact_weights() const { return lock_living(intact_weights_); }

  /// Looks at the gradients, the weights and the program's looks as they are now.
  Conduct conduct() const;

  /// True if the weights of a later call are new tensors that hold this one's value.
  bool has_spoiled_weights_of(const BadStep& later) const;
  /// Looks for the value in tensors that updates have made from the weights.
  Rebound rebound();
  /// True if the last that was seen of the weights is that such a tensor had replaced one.
  bool had_adopted_bad_weight() const;

  /// The alarm as it is to be delivered now.
  Harm harm_with(Outcome outcome) const;

  std::shared_ptr<Policy> policy;
  Harm harm;
  std::thread::id thread = std::this_thread::get_id();
  ScalerStep scaler_step;
  /// The call had no loss of its own, as when it carries on a cached gradient.
  bool starts_from_gradients = false;
  bool has_shards = false;  ///< See `Gradients::has_shards`.
  int calls = 1;            ///< This many bad calls have been held as this one.
  int postponements = 0;    ///< Its pardon has been put off this often since the latest bad call.
  bool has_trained_on_bad_weights = false;

 private:
  bool has_changed_weights() const;
  GradientsState count_spoiled_gradients() const;
  void add_looks(Conduct& conduct) const;

  std::uint64_t since_;
  std::uint64_t entered_at_;
  std::uint64_t left_at_ = 0;
  std::vector<OriginPtr> origins_;
  std::vector<WeakView> gradients_;
  std::vector<WeakView> intact_weights_;
  Rebinding rebinding_;
  Rebinding finite_rebinding_;  // This follows gradients that are finite, although the loss is not.
  std::vector<WeakView> latest_weights_;
  bool was_adopted_ = false;
  bool had_bad_gradients_ = false;
  std::vector<std::optional<std::size_t>> digests_;  // There is one for each of `harm.weights`.
};

}  // namespace torchblame::detail
