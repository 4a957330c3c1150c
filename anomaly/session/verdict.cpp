#include "anomaly/session/verdict.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <utility>

#include "anomaly/alarms/alarms.h"
#include "anomaly/alarms/held.h"
#include "anomaly/alarms/loss_scaling.h"
#include "anomaly/alarms/queued.h"
#include "anomaly/autograd/node_trace.h"
#include "anomaly/base/per_thread.h"
#include "anomaly/base/progress.h"
#include "anomaly/provenance/call_probe.h"
#include "anomaly/provenance/collectives.h"

namespace torchblame::detail {
namespace {

// The ticks at which this thread's latest calls ended.
struct PreviousCall {
  std::uint64_t backward = 0;
  std::uint64_t grad = 0;

  std::uint64_t& ended_at(bool of_backward) { return of_backward ? backward : grad; }
};

void clear_bad_gradients(const Gradients& gradients, const Inspection& inspection) {
  const std::size_t first = inspection.scalars.size() - gradients.values.size();
  for (const BadTensor& bad : inspection.bad) {
    if (bad.index < first || bad.index - first >= gradients.weights.size()) continue;
    // Of a nested pass, only the values are at hand and not the leaf.
    if (const at::Tensor& weight = gradients.weights[bad.index - first]; weight.requires_grad()) {
      weight.mutable_grad().reset();
    } else {
      const c10::InferenceMode no_version;  // Our own view of them counts no version.
      bad.part.zero_();
    }
  }
}

}  // namespace

Verdict::Verdict(std::shared_ptr<Policy> policy, const BackwardRequest& request, const Trace& call)
    : policy_(std::move(policy)),
      request_(request),
      call_site_(call.hash()),
      entered_at_(next_tick()) {}

void Verdict::before_pass() {
  if (request_.accumulates && is_any_alarm_held() && !is_optimizer_recovering()) {
    deliver_damage(*policy_);
    review_held(Deadline::NextBackward, policy_.get());
  }
  if (request_.accumulates) count_backward_call();
  LossScaling scaling = find_loss_scaling(
      request_.roots, request_.keep_graph,
      request_.outputs.empty() || !std::ranges::all_of(request_.outputs, is_scalar));
  scale_ = std::move(scaling.scale);
  if (request_.accumulates) find_losses(std::move(scaling.losses));
  // Peers must not be left alone in a collective, and a GPU is waited for only once, at the end.
  if (has_peers()) return;
  if (!losses_.empty() &&
      std::ranges::all_of(losses_, [](const at::Tensor& loss) { return loss.is_cpu(); })) {
    judge_losses(inspect(losses_, backward_reader()));
  }
  deliver_queued(false);
}

void Verdict::after_pass(std::span<const at::Tensor> leaves, std::span<const at::Tensor> results) {
  gradients_ = gather_gradients(leaves, results);
  std::vector<at::Tensor> tensors = losses_;
  const std::size_t first = tensors.size();
  std::ranges::copy(gradients_.values, std::back_inserter(tensors));
  const Inspection inspection = inspect(tensors, backward_reader());
  judge_losses(inspection);
  judge_gradients(inspection, first);
  end_step(!is_bad_);
  per_thread<PreviousCall>().ended_at(request_.accumulates) = next_tick();
  if (!is_bad_) note_healthy_call(*policy_, request_.accumulates);
  if (!to_hold_) return;
  to_hold_->add_gradients(gradients_.values, inspection);
  if (!to_hold_->had_bad_gradients() && has_empty_batch(to_hold_->harm)) {
    log_once(*policy_, to_hold_->harm_with(Outcome::EmptyBatch), Channel::LogWarning);
  } else {
    hold(std::move(*to_hold_));
  }
}

void Verdict::find_losses(std::vector<at::Tensor> unscaled) {
  if (request_.outputs.empty()) {
    find_loss_of_native_call();
  } else if (!unscaled.empty()) {
    losses_ = std::move(unscaled);
  } else {
    std::ranges::copy_if(
        request_.outputs, std::back_inserter(losses_),
        [](const at::Tensor& output) { return output.requires_grad() && is_scalar(output); });
  }
}

// The engine gets only the loss's node. A bad scalar that was made with that node is the loss.
void Verdict::find_loss_of_native_call() {
  for (const Sighting& sighting : recent_sightings()) {
    const bool is_root = std::ranges::any_of(request_.roots, [&](const Edge& root) {
      return root.function && root.function->sequence_nr() == sighting.node_sequence;
    });
    if (!is_root || !sighting.is_scalar) continue;
    Harm harm{.facts = {Harmed::Loss, FoundAt::BackwardEntry, kinds_of(sighting.value)},
              .origin = sighting.origin,
              .where = current_context()};
    if (!defers(harm)) sound(std::move(harm), nullptr);
    return;
  }
}

void Verdict::judge_losses(const Inspection& inspection) {
  const std::size_t count = std::exchange(losses_, {}).size();
  if (const auto value = count == 0 ? std::nullopt : inspection.scalars[0])
    record_loss(call_site_, *value);
  const BadTensor* worst = inspection.worst(0, count);
  if (worst == nullptr) return;
  // A gradient penalty is made of scaled gradients, and overflows with them.
  if (scale_.defined() && worst->origins.best()->blamed().context.in_backward) return;
  Harm harm = harm_of(*worst, Harmed::Loss, FoundAt::BackwardEntry);
  if (defers(harm)) return;
  if (inspection.scalars.size() == count) {
    harm.facts.gradients = GradientsState{.are_computed = false};
  } else if (inspection.worst(count) != nullptr) {
    harm.facts.gradients.emplace();
  }
  sound(std::move(harm), &inspection);
}

void Verdict::judge_gradients(const Inspection& inspection, std::size_t first) {
  const BadTensor* worst = inspection.worst(first);
  if (worst == nullptr) return;
  if (has_sounded_) return mark_reported(inspection);
  Harm harm = request_.accumulates ? harm_of(*worst, Harmed::Gradient, FoundAt::Accumulation)
                                   : harm_of(*worst, Harmed::GradResult, FoundAt::GradReturn);
  if (const std::size_t weight = worst->index - first; weight < gradients_.weights.size()) {
    harm.named = weak_storage_of(unwrapped(gradients_.weights[weight]).front());
  }
  if (request_.accumulates) {
    const auto total = std::ranges::count_if(gradients_.values, &at::Tensor::defined);
    harm.facts.gradients = GradientsState{true, std::ssize(inspection.bad), total};
  }
  if (scale_.defined()) {
    is_bad_ = true;
    harm.facts.hopeless_scaled_steps = count_bad_scaled_step(scale_, *harm.origin);
    if (!harm.facts.hopeless_scaled_steps) return log_once(*policy_, harm, Channel::LogInfo);
  } else if (defers(harm)) {
    return;
  }
  sound(std::move(harm), &inspection);
}

// Counts this call as bad. The result is true if the program may still deal with that itself.
bool Verdict::defers(const Harm& harm) {
  const bool was_bad = std::exchange(is_bad_, true);
  if (policy_->holds_alarms) {
    if (!to_hold_)
      to_hold_.emplace(policy_, completed(harm),
                       per_thread<PreviousCall>().ended_at(request_.accumulates), entered_at_);
    return true;
  }
  const int allowed = policy_->options.max_skips;
  std::atomic<int>& in_a_row = policy_->bad_calls(request_.accumulates);
  if (!was_bad && allowed > 0) ++in_a_row;
  if (allowed == 0 || in_a_row > allowed) return false;
  Harm skipped = harm;
  skipped.facts.skips = Skips{.allowed = allowed, .is_tolerated = true};
  log_once(*policy_, skipped, Channel::LogWarning);
  return true;
}

bool Verdict::has_empty_batch(const Harm& harm) const {
  const auto cause = cause_of(*harm.origin);
  return (cause == Cause::MeanOfNothing || cause == Cause::ZeroByZero) &&
         is_of_empty_batch(request_.roots);
}

// Adds what can be known only while the graph is there.
Harm Verdict::completed(Harm harm) const {
  std::vector<at::Tensor> weights = gradients_.weights;
  if (weights.empty()) {
    each_node(request_.roots, {}, [&](const NodePtr& node) {
      if (const at::Tensor* leaf = leaf_of(*node)) weights.push_back(*leaf);
    });
  }
  harm.add_weights(weights);
  harm.clues = find_graph_clues(*harm.origin, request_.roots);
  if (request_.accumulates && !request_.outputs.empty()) harm.add_losses();
  return harm;
}

void Verdict::sound(Harm harm, const Inspection* inspection) {
  has_sounded_ = true;
  to_hold_.reset();
  end_step(false);
  const int in_a_row = policy_->bad_calls(request_.accumulates).exchange(0);
  if (!harm.facts.hopeless_scaled_steps)
    harm.facts.skips = Skips{policy_->options.max_skips, in_a_row};
  if (inspection != nullptr) mark_reported(*inspection);
  harm = completed(std::move(harm));
  if (inspection != nullptr && policy_->precedes_rerun)
    clear_bad_gradients(gradients_, *inspection);
  sound_alarm(*policy_, harm);
}

}  // namespace torchblame::detail
