#include "anomaly/session/backward.h"

#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <utility>

#include "anomaly/alarms/audit.h"
#include "anomaly/alarms/loss_scaling.h"
#include "anomaly/autograd/node_trace.h"
#include "anomaly/base/progress.h"
#include "anomaly/base/switches.h"
#include "anomaly/explain/births.h"
#include "anomaly/observer/cuts.h"
#include "anomaly/provenance/call_probe.h"
#include "anomaly/provenance/collectives.h"
#include "anomaly/provenance/marks.h"
#include "anomaly/session/nested_leaves.h"
#include "anomaly/stacks/backward_caller.h"

namespace torchblame::detail {
namespace {

struct LastCall {
  bool has_judged = false;
};

}  // namespace

void BackwardCall::enter() {
  restore_torch_flag();
  take_node_failure();  // An earlier call's.
  is_nested_ = torch::autograd::get_current_graph_task_id() != -1;
  policy_ = active_policy();
  trace_ = Trace::capture();
  if (!is_nested_) set_backward_caller(trace_);
  if (!is_nested_ && request_.accumulates && policy_) count_backward_call();
  if (!is_nested_) deliver_failed_checks(false);
  if (policy_ && !is_nested_) {
    LossScaling scaling = find_loss_scaling(
        request_.roots, request_.keep_graph,
        request_.outputs.empty() || !std::ranges::all_of(request_.outputs, is_scalar));
    scale_ = std::move(scaling.scale);
    if (request_.accumulates) find_losses(std::move(scaling.losses));
    // A GPU is waited for once, at the end. Peers must not be left alone in a collective.
    if (!losses_.empty() && !has_peers() &&
        std::ranges::all_of(losses_, [](const at::Tensor& loss) { return loss.is_cpu(); })) {
      judge_losses(inspect(losses_, backward_reader()));
    }
    if (!has_peers()) deliver_queued(false);
  }
  walk_graph();
  running_.emplace(thread_state().backward_depth);
  thread_state().is_updating = true;
}

void BackwardCall::stop_running() {
  NodeTrace::count_freed(std::exchange(freed_nodes_, 0));
  if (!running_) return;
  running_.reset();
  thread_state().is_updating = is_nested_;
}

void BackwardCall::leave(std::span<const at::Tensor> results) {
  stop_running();
  if (is_scanning_ops() && !is_nested_) note_gradients(results, trace_);
  if (is_nested_) {
    if (policy_) note_nested_leaves(leaves_);
    return;
  }
  if (policy_) {
    judge_gradients(results);
    end_step(!is_bad_);
    prune_marks();
    if (request_.accumulates) thread_state().batch = nullptr;
    if (!is_bad_) policy_->bad_steps = 0;
  }
  deliver_queued(false);
}

void BackwardCall::find_losses(std::vector<at::Tensor> unscaled) {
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
void BackwardCall::find_loss_of_native_call() {
  for (const Sighting& sighting : recent_sightings()) {
    const bool is_root = std::ranges::any_of(request_.roots, [&](const Edge& root) {
      return root.function && root.function->sequence_nr() == sighting.node_sequence;
    });
    if (!is_root || !sighting.is_scalar) continue;
    Harm harm{.facts = {Harmed::Loss, FoundAt::BackwardEntry, kinds_of(sighting.value)},
              .origin = sighting.origin,
              .where = current_context()};
    if (!forgives(harm)) sound(std::move(harm));
    return;
  }
}

void BackwardCall::walk_graph() {
  const bool marks_freed = is_tracing_nodes() && !request_.keep_graph;
  const bool needs_leaves = policy_ && request_.accumulates;
  if (!marks_freed && !needs_leaves) return;
  leaves_.clear();
  each_node(request_.roots, request_.wanted, [&](const NodePtr& node) {
    if (const at::Tensor* leaf = needs_leaves ? leaf_of(*node) : nullptr) leaves_.push_back(*leaf);
    NodeTrace* metadata = marks_freed ? NodeTrace::of(*node) : nullptr;
    if (metadata == nullptr || metadata->freed.exchange(true, std::memory_order_relaxed)) return;
    metadata->freed_by = trace_;
    ++freed_nodes_;
  });
}

void BackwardCall::judge_losses(const Inspection& inspection) {
  const std::size_t count = std::exchange(losses_, {}).size();
  if (const auto value = count == 0 ? std::nullopt : inspection.scalars[0]) {
    record_loss(trace_.hash(), *value);
  }
  const BadTensor* worst = inspection.worst(0, count);
  if (worst == nullptr) return;
  // A gradient penalty is made of scaled gradients, and overflows with them.
  if (scale_.defined() && worst->origins.best()->blamed().context.in_backward) return;
  Harm harm = harm_of(*worst, Harmed::Loss, FoundAt::BackwardEntry);
  if (forgives(harm)) return;
  if (inspection.scalars.size() == count) {
    harm.facts.gradients = GradientsState{.are_computed = false};
  } else if (inspection.worst(count) != nullptr) {
    harm.facts.gradients.emplace();
  }
  mark_reported(inspection);
  sound(std::move(harm));
}

void BackwardCall::judge_gradients(std::span<const at::Tensor> results) {
  std::vector<at::Tensor> tensors = losses_;
  const std::size_t first = tensors.size();
  const std::size_t own_leaves = leaves_.size();
  for (const at::Tensor& leaf : leaves_) tensors.push_back(leaf.grad());
  for (LeafGradient& nested : take_nested_leaves()) {
    leaves_.push_back(std::move(nested.leaf));
    tensors.push_back(std::move(nested.gradient));
  }
  tensors.insert(tensors.end(), results.begin(), results.end());
  if (has_peers()) std::ranges::move(take_reduced_shards(), std::back_inserter(tensors));

  const Inspection inspection = inspect(tensors, backward_reader());
  per_thread<LastCall>().has_judged = policy_->precedes_rerun;
  for (const BadTensor& bad : inspection.bad) {
    const std::size_t index = bad.index - first;
    if (bad.index < first || index >= leaves_.size()) continue;
    if (index < own_leaves) {
      spoiled_.push_back(leaves_[index]);
    } else {
      spoiled_nested_.push_back(bad.part);
    }
  }
  judge_losses(inspection);
  const BadTensor* worst = inspection.worst(first);
  if (worst == nullptr) return;
  if (has_sounded_) {
    mark_reported(inspection);
    return;
  }
  const std::size_t leaf = worst->index - first;
  Harm harm = request_.accumulates ? harm_of(*worst, Harmed::Gradient, FoundAt::Accumulation)
                                   : harm_of(*worst, Harmed::GradResult, FoundAt::GradReturn);
  if (leaf < leaves_.size()) harm.named = weak_storage_of(unwrapped(leaves_[leaf]).front());
  if (request_.accumulates) {
    harm.facts.gradients = GradientsState{true, std::ssize(inspection.bad),
                                          static_cast<std::int64_t>(tensors.size() - first)};
  }
  if (scale_.defined()) {
    is_bad_ = true;
    const auto hopeless_steps = count_bad_scaled_step(scale_, *harm.origin);
    if (!hopeless_steps) {
      log_once(*policy_, harm, Channel::LogInfo);
      return;
    }
    harm.facts.hopeless_scaled_steps = hopeless_steps;
  } else if (forgives(harm)) {
    return;
  }
  mark_reported(inspection);
  sound(std::move(harm));
}

// Counts this step as bad. True while the loop is still allowed to drop it.
bool BackwardCall::forgives(const Harm& harm) {
  const int allowed = policy_->options.max_skips;
  if (!std::exchange(is_bad_, true) && allowed > 0) ++policy_->bad_steps;
  if (allowed == 0 || policy_->bad_steps > allowed) return false;
  Harm skipped = harm;
  skipped.facts.skips = Skips{.allowed = allowed, .is_tolerated = true};
  log_once(*policy_, skipped, Channel::LogWarning);
  return true;
}

void BackwardCall::sound(Harm harm) {
  has_sounded_ = true;
  end_step(false);
  const int bad_steps = policy_->bad_steps.exchange(0);
  if (!harm.facts.hopeless_scaled_steps)
    harm.facts.skips = Skips{policy_->options.max_skips, bad_steps};
  mark_reported(*harm.origin);
  std::vector<at::Tensor> weights = leaves_;
  if (weights.empty()) {
    each_node(request_.roots, {}, [&](const NodePtr& node) {
      if (const at::Tensor* leaf = leaf_of(*node)) weights.push_back(*leaf);
    });
  }
  if (policy_->precedes_rerun) {
    for (const at::Tensor& leaf : spoiled_) leaf.mutable_grad().reset();
    for (const at::Tensor& gradient : spoiled_nested_) gradient.zero_();
  }
  harm.weights = weights;
  harm.clues = find_graph_clues(*harm.origin, request_.roots);
  harm.shows_losses = request_.accumulates && !request_.outputs.empty();
  sound_alarm(*policy_, harm);
}

void check_pending_loss(const at::Tensor& loss) {
  const auto policy = active_policy();
  if (!policy || std::exchange(per_thread<LastCall>().has_judged, false)) return;
  const Inspection inspection = inspect({&loss, 1}, backward_reader());
  if (const BadTensor* worst = inspection.worst()) {
    sound_alarm(*policy, harm_of(*worst, Harmed::Loss, FoundAt::StepReturn));
  }
}

}  // namespace torchblame::detail
