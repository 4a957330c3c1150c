#include "anomaly/findings/surveyor.h"

#include <algorithm>
#include <array>
#include <utility>

#include "anomaly/base/per_thread.h"
#include "anomaly/base/progress.h"
#include "anomaly/findings/late_findings.h"
#include "anomaly/graph/survey.h"
#include "anomaly/nonfinite/escapes.h"
#include "anomaly/record/node_trace.h"

namespace torchblame::detail {
namespace {

// Where two detectors see one fault, the one that says more about it comes first.
constexpr std::array kDetectors{broadcast_detector,       squashed_twice_detector,
                                revived_loss_detector,    dead_loss_term_detector,
                                cut_weight_detector,      cut_by_checkpoint_detector,
                                flat_op_detector,         unregistered_parameter_detector,
                                stale_optimizer_detector, cleared_early_detector,
                                never_cleared_detector,   lost_to_rounding_detector,
                                zero_rate_detector,       ddp_bypassed_detector};

constexpr int kShortestSurvey = 3;
constexpr int kLongestSurvey = 128;
constexpr int kMaxPassesInStep = 256;
// Beyond this many, at most one step in a hundred is surveyed.
constexpr std::int64_t kFreeSteps = 256;
constexpr std::size_t kMaxKnown = 1024;
// Each optimizer whose weights are compared takes a key in the job's store.
constexpr std::size_t kMaxCompared = 16;

// A loss that is put together on a new line may have a new term.
std::uint64_t identity_of_loss(const BackwardRequest& request, const Trace& call) {
  const NodePtr& root = request.roots.empty() ? NodePtr() : request.roots[0].function;
  const NodeTrace* metadata = root ? NodeTrace::of(*root) : nullptr;
  return call.hash() + (metadata == nullptr ? 0 : 3 * metadata->lineage.trace.hash());
}

std::vector<Value*> roots_in(Graph& graph, const BackwardRequest& request, const Trace& call) {
  std::vector<Value*> roots;
  for (const at::Tensor& output : request.outputs) roots.push_back(graph.value_of(output, call));
  // A C++ program gives the engine only the nodes.
  for (const Edge& root : request.outputs.empty() ? request.roots : std::vector<Edge>()) {
    if (Value* value =
            root.function ? graph.value_with_node(root.function->sequence_nr()) : nullptr)
      roots.push_back(value);
  }
  return roots;
}

bool has_rate_and_gradient(const Update& update) {
  std::size_t first = 0;
  return std::ranges::any_of(update.groups, [&](const GroupEnd& group) {
    const auto weights =
        update.weights.first(group.position).subspan(std::exchange(first, group.position));
    return group.rate != 0 && std::ranges::any_of(weights, [](const at::Tensor& weight) {
             return weight.is_leaf() && weight.grad().defined();
           });
  });
}

}  // namespace

void Surveyor::open() {
  if (!is_open()) {
    for (const auto make : kDetectors) detectors_.push_back(make(inquiry));
    steps_of_survey_ = passes_since_step_ = 0;
  }
  rounds_left_ = kShortestSurvey;
  round_.clear();
  thread_state().surveying = Surveying::Ops;
}

void Surveyor::look_again() {
  if (surveyed_steps_ > kFreeSteps + (steps_ / 100)) return;
  if (is_open()) {
    open();
  } else if (thread_state().surveying != Surveying::Ops) {
    thread_state().surveying = Surveying::AtNextNode;
  }
}

void Surveyor::stop() {
  detectors_.clear();
  thread_survey().graph.clear();
  thread_survey().weights.prune();
  thread_state().surveying = Surveying::Off;
}

void Surveyor::forget() {
  *this = {};
  thread_state().surveying = Surveying::AtNextNode;
}

void Surveyor::note_construction(OptimizerId optimizer) {
  if (optimizers_.size() >= kMaxKnown) optimizers_.clear();
  optimizers_[optimizer] = std::make_shared<OptimizerRecord>(
      OptimizerRecord{.construction = Trace::capture(), .constructed_at = next_tick()});
  inquiry.settled_lines.clear();
  look_again();
}

void Surveyor::note_schedule(OptimizerId optimizer) {
  std::shared_ptr<OptimizerRecord>& record = optimizers_[optimizer];
  if (!record) record = std::make_shared<OptimizerRecord>();
  record->latest_schedule = Trace::capture();
  ++record->schedules;
  record->is_scheduled_since_step = record->stepped_at != 0;
}

void Surveyor::before_pass(std::span<const at::Tensor> leaves) {
  const Surveying surveying = thread_state().surveying;
  if (surveying == Surveying::Paused || (surveying == Surveying::Ops && !is_open())) open();
  // What another thread does to the same weights is not seen here.
  const std::int64_t calls = total_progress().backward_calls;
  if (std::exchange(calls_of_all_threads_, calls) < calls - 1 && is_open() &&
      steps_of_survey_ > 0) {
    detectors_.clear();
    open();
    rounds_left_ = 1;
  }
  if (!is_open()) return;
  thread_survey().weights.is_in_step = false;
  for (const auto& detector : detectors_) detector->see_leaves(leaves, thread_survey().weights);
}

void Surveyor::after_pass(const BackwardRequest& request, const Trace& call,
                          std::span<const at::Tensor> weights,
                          std::span<const at::Tensor> gradients) {
  auto& [ledger, graph, budget] = thread_survey();
  Pass pass{graph, ledger, call, request.roots};
  if (is_open() && thread_state().surveying == Surveying::Ops) {
    pass.losses = roots_in(graph, request, call);
    pass.differentiated = graph.differentiate(pass.losses);
    std::erase_if(pass.losses, [](const Value* each) { return each->numel != 1; });
  }
  if (!request.accumulates) return;
  latest_pass_ = next_tick();
  latest_batch_ = thread_state().batch;
  if (is_open()) {
    for (std::size_t i = 0; i < weights.size(); ++i) {
      const WeightPtr weight = gradients[i].defined() ? ledger.obtain(weights[i]) : nullptr;
      if (!weight) continue;
      weight->reached_at = latest_pass_;
      ledger.follow(*weight, gradients[i]);
      pass.reached.push_back(weight);
    }
    for (const auto& detector : detectors_) detector->see_pass(pass);
    if (thread_survey().is_half_full()) graph.clear();
    graph.end_pass();
    const int limit = steps_ > 0 || !optimizers_.empty() ? kMaxPassesInStep : kShortestSurvey;
    if (++passes_since_step_ >= limit) {
      surveyed_steps_ += passes_since_step_;
      stop();
    }
  }
  if (known_losses_.size() < kMaxKnown &&
      known_losses_.insert(identity_of_loss(request, call)).second)
    look_again();
}

std::shared_ptr<OptimizerRecord> Surveyor::record_of(const Update& update) {
  if (optimizers_.size() > kMaxKnown) optimizers_.clear();
  std::shared_ptr<OptimizerRecord>& record = optimizers_[update.optimizer];
  const bool has_other_weights =
      record && record->size != 0 &&
      record->first_weight.id() != weak_storage_of(update.weights.front()).id();
  // One that was built unseen may have the address of an earlier one. Some replace their storages.
  if (!record || (has_other_weights && !record->construction)) {
    record = std::make_shared<OptimizerRecord>();
    inquiry.settled_lines.clear();
  }
  if (std::exchange(record->size, update.weights.size()) != update.weights.size() ||
      has_other_weights) {
    record->first_weight = weak_storage_of(update.weights.front());
    look_again();
  }
  return record;
}

OptimizerStep Surveyor::describe(const Update& update, std::shared_ptr<OptimizerRecord> record) {
  WeightLedger& ledger = thread_survey().weights;
  OptimizerStep step{thread_survey().graph, ledger, std::move(record), Trace::capture(),
                     next_tick()};
  const GroupEnd* group = update.groups.data();
  for (std::size_t i = 0; i < update.weights.size(); ++i) {
    while (group->position <= i) ++group;
    const at::Tensor& tensor = update.weights[i];
    if (!tensor.is_leaf()) continue;
    const WeightPtr weight = ledger.obtain(tensor);
    bool has_gradient = tensor.grad().defined();
    if (weight) {
      weight->is_optimised = true;
      ledger.follow(*weight, tensor.grad());
      const auto& writes = weight->gradient;
      has_gradient &= !writes || !writes->holds_zeros || writes->last_fill < weight->reached_at;
      step.weights.push_back({&tensor, weight, group->rate, has_gradient});
    }
    step.has_gradient |= has_gradient;
  }
  return step;
}

void Surveyor::before_update(const Update& update, bool is_torchs, bool is_after_closure) {
  if (update.weights.empty()) return;
  const std::shared_ptr<OptimizerRecord> record = record_of(update);
  // This is a subclass's call of `super().step()`, or a step with gradients from elsewhere.
  if (latest_pass_ <= record->stepped_at) return;
  const bool is_idle = !has_rate_and_gradient(update);
  if (!is_idle) {
    record->has_had_rate = true;
    record->awaits_end = false;
    take_findings_of_idle_runs();
  }
  if (record->first_step == 0) record->first_step = steps_ + 1;
  record->latest_step = ++steps_;
  if (is_open()) {
    OptimizerStep step = describe(update, record);
    step.is_torchs = is_torchs;
    step.is_after_closure = is_after_closure;
    for (const auto& detector : detectors_) detector->see_step(step);
    if (drifts_.size() < kMaxCompared || drifts_.contains(record->first_step))
      drifts_[record->first_step].see_step(steps_ - 1, step, inquiry);
    thread_survey().weights.is_in_step = true;
    plan_next_step(update.optimizer);
  }
  diverging_.see_step(*record, update.weights, inquiry);
  ask_program({update.weights, record->stepped_at, latest_batch_.get()});
  record->stepped_at = next_tick();
  if (!std::exchange(record->is_idle, is_idle) && is_idle) look_again();
  if (steps_ >= next_routine_survey_) {
    next_routine_survey_ += std::min(steps_, kLongestGap);
    if (!is_open()) look_again();
  }
}

// A critic may step several times for each step of its generator.
bool Surveyor::is_round_complete() const {
  return std::ranges::all_of(optimizers_, [&](const auto& each) {
    const std::int64_t latest = each.second->latest_step;
    return latest == 0 || steps_ - latest > kManySteps || round_.contains(each.first);
  });
}

void Surveyor::plan_next_step(OptimizerId optimizer) {
  ++surveyed_steps_;
  passes_since_step_ = 0;
  if (round_.contains(optimizer) && is_round_complete()) round_.clear();
  if (round_.empty()) --rounds_left_;
  round_.insert(optimizer);
  Surveying needed = rounds_left_ > 0 ? Surveying::Ops : Surveying::Off;
  for (const auto& detector : detectors_) needed = std::max(needed, detector->needs());
  if (needed == Surveying::Off || ++steps_of_survey_ >= kLongestSurvey) return stop();
  // A small graph outlives a step or a pass, as a GAN's forward pass does.
  if (needed != Surveying::Ops || thread_survey().is_half_full()) thread_survey().graph.clear();
  thread_state().surveying = needed;
}

void Surveyor::after_update() {
  thread_survey().weights.is_in_step = false;
  note_step_ended();
  find_escaped_nans(inquiry, kManySteps);
}

void Surveyor::ask_program(const Program::Occasion& occasion) {
  if (program().has_suspicion.load(std::memory_order_relaxed))
    std::ranges::move(program().own_findings(occasion), std::back_inserter(inquiry.findings));
}

void Surveyor::conclude() {
  ask_program({});
  diverging_.conclude(inquiry);
  find_escaped_nans(inquiry, 0);
  const bool has_any_learnt = std::ranges::any_of(optimizers_, [](const auto& each) {
    return each.second->stepped_at != 0 && !each.second->is_idle &&
           is_alive(each.second->first_weight);
  });
  for (Diagnosis& finding : take_findings_of_idle_runs()) {
    if (!has_any_learnt) inquiry.findings.push_back(std::move(finding));
  }
}

Surveyor& surveyor() {
  return per_thread<Surveyor>();
}

}  // namespace torchblame::detail
