#include "anomaly/session/verdict.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <utility>

#include "anomaly/alarms/alarms.h"
#include "anomaly/alarms/held.h"
#include "anomaly/alarms/last_update.h"
#include "anomaly/alarms/late.h"
#include "anomaly/alarms/loss_scaling.h"
#include "anomaly/alarms/queued.h"
#include "anomaly/alarms/replays.h"
#include "anomaly/base/losses.h"
#include "anomaly/base/per_thread.h"
#include "anomaly/base/progress.h"
#include "anomaly/base/shield.h"
#include "anomaly/base/thread_state.h"
#include "anomaly/nonfinite/call_probe.h"
#include "anomaly/nonfinite/collectives.h"
#include "anomaly/nonfinite/deferred/journal.h"
#include "anomaly/nonfinite/weight_sizes.h"
#include "anomaly/record/node_trace.h"

namespace torchblame::detail {
namespace {

// A program whose optimizer never steps waits once in this many backward calls.
constexpr std::size_t kMaxPutOff = 256;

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
      roots_(request.roots),
      accumulates_(request.accumulates),
      is_native_(request.outputs.empty()),
      starts_from_gradients_(!std::ranges::all_of(request.outputs, is_scalar)),
      call_site_(call.hash()),
      entered_at_(next_tick()) {}

void Verdict::before_pass(const BackwardRequest& request) {
  // With peers, no rank may stop at a point that depends on how far its GPU has come.
  if (count_put_off() >= kMaxPutOff || is_any_put_off_overdue() ||
      (!has_peers() && accelerator().has_alarming_scan()))
    conclude_put_off(false);
  if (accumulates_ && is_any_alarm_held() && !is_optimizer_recovering()) {
    end_journal();
    deliver_damage(*policy_);
    review_held(Deadline::NextBackward, policy_.get());
  }
  if (accumulates_) count_backward_call();
  number_ = run_progress().backward_calls;
  batch_ = thread_state().batch;
  if (policy_->is_of_run && !accumulates_) inputs_ = request.inputs;
  LossScaling scaling =
      find_loss_scaling(roots_, request.keep_graph, is_native_ || starts_from_gradients_);
  scale_ = std::move(scaling.scale);
  scaler_step_ = std::move(scaling.step);
  if (accumulates_) find_losses(request, std::move(scaling.losses));
  // Peers must not be left alone in a collective, and a GPU is waited for only once, at the end.
  if (has_peers() ||
      !std::ranges::all_of(losses_, [](const at::Tensor& loss) { return loss.is_cpu(); })) {
    scan_losses_before_backward(losses_, backward_reader());
  } else if (!losses_.empty()) {
    const std::vector<at::Tensor> losses = std::exchange(losses_, {});
    judge_losses(inspect(losses, backward_reader()), losses.size());
  }
  if (!has_peers()) deliver_queued(false);
}

void Verdict::after_pass(std::span<const at::Tensor> leaves, Gradients gradients) {
  left_at_ = next_tick();
  gradients_ = std::move(gradients);
  has_shards_ = accumulates_ && gradients_.has_shards();
  if (accumulates_) {
    const std::span unscaled =
        std::span(gradients_.values).first(scale_.defined() ? 0 : gradients_.weights.size());
    note_sizes(gradients_.weights, unscaled);
    // The later micro-batches of a step have the same weights as its first.
    if (count_put_off() == 0) note_sizes_on_device(gradients_.weights, unscaled);
  }
  std::vector<at::Tensor> tensors = std::exchange(losses_, {});
  loss_count_ = tensors.size();
  if (accumulates_ && !leaves.empty() && accelerator().is_capturing(leaves[0].device())) {
    return watch_in_graph(tensors, scale_.defined() ? std::vector<at::Tensor>() : gradients_.values,
                          gradients_.weights);
  }
  std::ranges::copy(gradients_.values, std::back_inserter(tensors));
  is_overflow_routine_ = scale_.defined() && is_overflow_routine(scale_);
  inspection_.emplace(tensors, backward_reader(),
                      is_overflow_routine_ ? Purpose::Scaled : Purpose::Harm);
  if (may_be_put_off()) return put_off_conclusion();
  // What `grad` has made may yet go into a loss.
  if (accumulates_ || count_put_off() > 0) conclude_put_off(false);
  if (accumulates_) count_scanned_step();
  conclude();
}

// An optimizer that has been made may be compiled or unused, and its hooks then never run.
bool Verdict::may_be_put_off() const {
  return inspection_->is_waiting_for_device() && !scans_each_result() && !policy_->precedes_rerun &&
         !is_any_alarm_held() && total_progress().optimizer_steps > 0 && frontend().has_optimizer();
}

// Until then the program must be free to drop its graph and its gradients.
void Verdict::put_off_conclusion() {
  where_ = current_context();
  inputs_.clear();
  was_batch_empty_ = policy_->holds_alarms && is_of_empty_batch(roots_);
  std::vector<WeakNode> nodes;
  for (const Edge& root : std::exchange(roots_, {})) {
    if (root.function) nodes.push_back(weakly(root.function));
  }
  put_off(
      [self = shared_from_this(), nodes = std::move(nodes),
       weak = WeakGradients(std::exchange(gradients_, {}))] {
        for (const WeakNode& node : nodes) {
          if (NodePtr root = node.lock()) self->roots_.emplace_back(std::move(root), 0);
        }
        self->weak_gradients_ = &weak;
        self->conclude();
      },
      [step = scaler_step_] { return step.has_ended(); });
  thread_state().before_next_write = [] {
    if (count_put_off() > 0) shielded("a write to a weight", [] { conclude_put_off(false); });
  };
}

// A rank gets back only its own shard of the gradients, which may lack the bad values that it made.
bool Verdict::add_sent_gradients(Inspection& inspection) const {
  const Origins sent = has_shards_ && !is_bad_ && inspection.bad.empty()
                           ? sent_gradients(entered_at_, left_at_)
                           : Origins();
  if (sent.kinds() == 0) return false;
  inspection.bad.push_back({inspection.scalars.size() - 1, {}, sent.kinds(), sent});
  return true;
}

void Verdict::conclude() {
  Inspection inspection = inspection_->finish();
  const bool has_sent_away = add_sent_gradients(inspection);
  if (is_bad_ || !inspection.bad.empty()) {
    if (weak_gradients_ != nullptr) gradients_ = weak_gradients_->lock();
    end_journal();
    if (is_bad_ || !is_overflow_routine_ || inspection.worst(0, loss_count_) != nullptr)
      scan_next_steps();
  }
  judge_losses(inspection, loss_count_);
  judge_gradients(inspection, loss_count_);
  end_step(!is_bad_);
  per_thread<PreviousCall>().ended_at(accumulates_) = left_at_;
  if (!is_bad_) note_healthy_call(*policy_, accumulates_);
  if (!is_bad_ && policy_->is_of_run)
    note_last_call(accumulates_ ? gradients_.weights : inputs_, gradients_.values);
  if (accumulates_ && starts_from_gradients_)
    carry_on_held(*policy_, gradients_.weights, gradients_.values);
  if (!to_hold_) return;
  to_hold_->starts_from_gradients = starts_from_gradients_;
  to_hold_->scaler_step = scaler_step_;
  to_hold_->has_shards = has_shards_;
  to_hold_->add_gradients(gradients_.values, inspection, left_at_);
  if (!to_hold_->had_bad_gradients() && has_empty_batch(to_hold_->harm)) {
    log_once(*policy_, to_hold_->harm_with(Outcome::EmptyBatch), Channel::LogWarning);
  } else if (has_sent_away) {
    // The owner of the shard may yet mend it, which this rank would not see.
    log_once(*policy_, to_hold_->harm_with(Outcome::SentAway), Channel::LogWarning);
  } else {
    hold(std::move(*to_hold_));
  }
}

Harm Verdict::harm_here(const BadTensor& bad, Harmed subject, FoundAt found_at) const {
  Harm harm = harm_of(bad, subject, found_at);
  if (!where_) return harm;
  // The step that is open now may have another batch.
  if (harm.where.backward_calls != where_->backward_calls || harm.where.step != where_->step)
    harm.batch = "";
  harm.where = *where_;
  return harm;
}

void Verdict::find_losses(const BackwardRequest& request, std::vector<at::Tensor> unscaled) {
  if (is_native_) {
    find_loss_of_native_call();
  } else if (!unscaled.empty()) {
    losses_ = std::move(unscaled);
  } else {
    std::ranges::copy_if(
        request.outputs, std::back_inserter(losses_),
        [](const at::Tensor& output) { return output.requires_grad() && is_scalar(output); });
  }
}

// The engine gets only the loss's node. A bad scalar that was made with that node is the loss.
void Verdict::find_loss_of_native_call() {
  const auto is_root = [&](std::uint64_t sequence) {
    return std::ranges::any_of(roots_, [&](const Edge& root) {
      return root.function && root.function->sequence_nr() == sequence;
    });
  };
  // Later ops that make no node, such as the `ones_like` of `backward`, have the same number.
  losses_ = first_results(
      [&](const Entry& entry) { return entry.node_sequence && is_root(*entry.node_sequence); });
  std::erase_if(losses_, [](const at::Tensor& each) { return !is_scalar(each); });
  for (const Sighting& sighting : recent_sightings()) {
    if (!is_root(sighting.node_sequence) || !sighting.is_scalar) continue;
    Harm harm{.facts = {Harmed::Loss, FoundAt::BackwardEntry, kinds_of(sighting.value)},
              .origin = sighting.origin,
              .where = current_context()};
    if (!defers(harm)) sound(std::move(harm), nullptr);
    return;
  }
}

void Verdict::judge_losses(const Inspection& inspection, std::size_t count) {
  for (const BadTensor& bad : inspection.bad)
    bad.origins.best()->blamed().has_reached_backward = true;
  if (const auto value = count == 0 ? std::nullopt : inspection.scalars[0])
    record_loss(call_site_, *value, number_, batch_.get());
  const BadTensor* worst = inspection.worst(0, count);
  if (worst == nullptr) return;
  // A gradient penalty is made of scaled gradients, and overflows with them.
  if (scale_.defined() && worst->origins.best()->blamed().context.in_backward) return;
  Harm harm = harm_here(*worst, Harmed::Loss, FoundAt::BackwardEntry);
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
  Harm harm = accumulates_ ? harm_here(*worst, Harmed::Gradient, FoundAt::Accumulation)
                           : harm_here(*worst, Harmed::GradResult, FoundAt::GradReturn);
  if (const std::size_t weight = worst->index - first;
      weight < gradients_.weights.size() && gradients_.weights[weight].defined()) {
    harm.named = weak_storage_of(unwrapped(gradients_.weights[weight]).front());
  }
  if (accumulates_) {
    harm.facts.gradients =
        has_shards_ ? GradientsState() : count_gradients(gradients_.values, inspection);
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
      to_hold_.emplace(policy_, completed(harm), per_thread<PreviousCall>().ended_at(accumulates_),
                       entered_at_);
    return true;
  }
  const int allowed = policy_->options.max_skips;
  std::atomic<int>& in_a_row = policy_->bad_calls(accumulates_);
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
         (where_ ? was_batch_empty_ : is_of_empty_batch(roots_));
}

// Adds what can be known only while the graph is there.
Harm Verdict::completed(Harm harm) const {
  std::vector<at::Tensor> weights = gradients_.weights;
  if (weights.empty()) {
    each_node(roots_, {}, [&](const NodePtr& node) {
      if (const at::Tensor* leaf = leaf_of(*node)) weights.push_back(*leaf);
    });
  }
  harm.add_weights(weights);
  harm.clues = find_graph_clues(*harm.origin, roots_);
  if (accumulates_ && !is_native_) harm.add_losses();
  return harm;
}

void Verdict::sound(Harm harm, const Inspection* inspection) {
  has_sounded_ = true;
  to_hold_.reset();
  end_step(false);
  const int in_a_row = policy_->bad_calls(accumulates_).exchange(0);
  if (!harm.facts.hopeless_scaled_steps)
    harm.facts.skips = Skips{policy_->options.max_skips, in_a_row};
  // The program may have cleared its gradients before a late conclusion.
  if (where_ && harm.facts.gradients && inspect(gradients_.values, backward_reader()).bad.empty())
    harm.facts.gradients.reset();
  if (inspection != nullptr) mark_reported(*inspection);
  harm = completed(std::move(harm));
  if (inspection != nullptr && policy_->precedes_rerun)
    clear_bad_gradients(gradients_, *inspection);
  sound_alarm(*policy_, harm);
}

}  // namespace torchblame::detail
