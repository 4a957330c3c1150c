// Weights that should be equal on all ranks have come to differ.

#include "anomaly/findings/ranks_drift.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "anomaly/base/frontend.h"
#include "anomaly/findings/describe.h"
#include "anomaly/graph/trail.h"
#include "anomaly/record/lost_hooks.h"
#include "anomaly/stall/exchange.h"

namespace torchblame::detail {
namespace {

using Fingerprint = RanksDrift::Fingerprint;

constexpr std::int64_t kSampledValues = 256;
constexpr std::size_t kKeptPrints = 8;
// Machines of different kinds may round the same update differently.
constexpr double kTolerance = 1e-5;

// The step at which the latest routine survey was to begin.
std::int64_t due_by(std::int64_t steps) {
  if (steps >= kLongestGap) return steps - (steps % kLongestGap);
  if (steps < kManySteps) return 0;
  return static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(steps)));
}

// An optimizer's first step has the same number on all ranks, and so names it.
std::string topic_of(const OptimizerStep& step) {
  return std::to_string(step.optimizer->first_step);
}

std::optional<Program::Replica> replica_of(const OptimizerStep& step) {
  std::vector<const void*> storages;
  storages.reserve(step.weights.size());
  for (const SteppedWeight& each : step.weights) storages.push_back(each.weight->storage());
  return program().replica(storages, RanksDrift::kMaxWeights);
}

std::optional<HostCopy> sample_of(const at::Tensor& weight) {
  const auto memory = memory_of(weight);
  if (!memory || !memory->region.dense || weight.numel() == 0) return std::nullopt;
  return HostCopy::of(weight.detach().as_strided({std::min(weight.numel(), kSampledValues)}, {1}));
}

RanksDrift::Sums sums_of(const std::vector<double>& values) {
  RanksDrift::Sums sums{};
  for (std::size_t i = 0; i < values.size(); ++i) {
    sums.by_cosine += values[i] * std::cos(static_cast<double>(i));
    sums.by_sine += values[i] * std::sin(static_cast<double>(i));
    sums.magnitudes += std::abs(values[i]);
  }
  return sums;
}

// A NaN has its alarm, and differs from nothing.
std::vector<std::size_t> differing_weights(const Fingerprint& one, const Fingerprint& other) {
  std::vector<std::size_t> found;
  for (std::size_t i = 0; i < std::min(one.weight_count, RanksDrift::kMaxWeights); ++i) {
    const auto& [a, b] = std::tie(one.weights.at(i), other.weights.at(i));
    const double distance = std::hypot(a.by_cosine - b.by_cosine, a.by_sine - b.by_sine);
    if (distance > kTolerance * (a.magnitudes + b.magnitudes)) found.push_back(i);
  }
  return found;
}

// The result is empty unless an op has written to a gradient since its backward pass.
Trace rewriter_of_gradients(const OptimizerStep& step, bool& has_any) {
  const auto rewritten = std::ranges::find_if(step.weights, [](const SteppedWeight& each) {
    return each.weight->gradient && each.weight->gradient->last > each.weight->reached_at;
  });
  has_any = rewritten != step.weights.end();
  if (!has_any) return {};
  Graph graph(rewritten->weight->reached_at);
  const Value* writer = last_seen_writer_of(graph.read_of(seen_now(rewritten->tensor->grad())));
  return writer == nullptr ? Trace() : writer->trace;
}

}  // namespace

void RanksDrift::see_step(std::int64_t steps, const OptimizerStep& step, Inquiry& inquiry) {
  if (is_over_ || own_job() == nullptr) return;
  const bool is_due = std::exchange(latest_due_, due_by(steps)) != due_by(steps);
  if (is_due) take(steps, step);
  share_arrived(step);
  if (!is_due && !taken_.empty() && taken_.back().print.steps > compared_until_)
    compare(step, inquiry);
}

void RanksDrift::take(std::int64_t steps, const OptimizerStep& step) {
  const auto replica = replica_of(step);
  const auto calls = replica ? calls_of_group(replica->group) : std::nullopt;
  if (!replica || !calls) return;
  own_rank_ = frontend().rank().value_or(0);
  other_rank_ = replica->first_ranks.at(own_rank_ == replica->first_ranks[0] ? 1 : 0);
  is_read_by_others_ = std::ranges::count(replica->first_ranks, own_rank_) > 0;
  Taken taken{.print = {.steps = steps, .calls = *calls, .weight_count = replica->weights.size()}};
  for (const at::Tensor& weight : replica->weights) {
    auto copy = sample_of(weight);
    if (!copy) return;
    taken.copies.push_back(std::move(*copy));
  }
  taken.print.rate = step.weights.empty() ? 0 : step.weights[0].rate;
  taken.print.schedules = step.optimizer->schedules;
  taken.rewriter = rewriter_of_gradients(step, taken.print.has_rewritten_gradient);
  taken_.push_back(std::move(taken));
  if (taken_.size() > kKeptPrints) taken_.pop_front();
}

void RanksDrift::share_arrived(const OptimizerStep& step) {
  bool has_news = false;
  std::string bytes;
  for (Taken& each : taken_) {
    if (!std::ranges::all_of(each.copies, &HostCopy::has_arrived)) break;
    for (std::size_t i = 0; i < each.copies.size(); ++i)
      each.print.weights.at(i) = sums_of(each.copies[i].values());
    has_news |= !std::exchange(each.copies, {}).empty();
    bytes.append(reinterpret_cast<const char*>(&each.print), sizeof(each.print));
  }
  if (has_news && is_read_by_others_) share(topic_of(step), bytes);
}

// Ranks that have taken other steps or made other calls, as under `join`, cannot be compared.
void RanksDrift::compare(const OptimizerStep& step, Inquiry& inquiry) {
  const std::string bytes = shared_by(other_rank_, topic_of(step));
  const Fingerprint* last_good = nullptr;
  for (std::size_t at = 0; at + sizeof(Fingerprint) <= bytes.size(); at += sizeof(Fingerprint)) {
    Fingerprint other{};
    std::memcpy(&other, bytes.data() + at, sizeof(other));
    const auto own =
        std::ranges::find(taken_, other.steps, [](const Taken& each) { return each.print.steps; });
    if (own == taken_.end() || !own->copies.empty()) continue;
    compared_until_ = other.steps;
    if (own->print.calls.all != other.calls.all || own->print.weight_count != other.weight_count)
      continue;
    if (differing_weights(own->print, other).empty()) {
      last_good = &own->print;
      continue;
    }
    is_over_ = true;
    if (last_good != nullptr) report(*own, other, *last_good, step, inquiry);
    return;
  }
}

void RanksDrift::report(const Taken& own, const Fingerprint& other, const Fingerprint& last_good,
                        const OptimizerStep& step, Inquiry& inquiry) const {
  const auto replica = replica_of(step);
  const Fingerprint& print = own.print;
  if (!replica || replica->weights.size() != print.weight_count) return;
  FindingFacts facts{.code = FindingCode::RanksDrift,
                     .steps = static_cast<int>(print.steps),
                     .other_rank = other_rank_,
                     .last_good_step = last_good.steps};
  // Several optimizers may share a wrapper, and one may step copies of its weights.
  const bool holds_any = std::ranges::any_of(replica->weights, [&](const at::Tensor& each) {
    return step.holds_any(std::array{step.ledger.find(each)});
  });
  std::vector<WeightPtr> weights;
  Trace move;
  for (const std::size_t i : differing_weights(print, other)) {
    WeightPtr weight = step.ledger.find(replica->weights[i]);
    if (!weight || (holds_any && !step.holds_any({&weight, 1}))) continue;
    weights.push_back(std::move(weight));
    if (!move) move = line_that_lost_hooks(replica->weights[i]);
  }
  if (weights.empty()) return;
  Trace line = step.call;
  // Ranks may train apart on purpose, and average now and then.
  if (!move && std::cmp_less(print.calls.in_backward - last_good.calls.in_backward,
                             print.steps - last_good.steps))
    return;
  // Of two ranks, the one that has done more knows the line.
  if (move) {
    facts.form = FindingForm::Moved;
    line = move;
  } else if (print.rate != other.rate && !std::isnan(print.rate + other.rate)) {
    if (print.schedules < other.schedules) return;
    const bool is_scheduled = step.optimizer->is_scheduled_since_step;
    facts.form = is_scheduled ? FindingForm::Scheduled : FindingForm::Rates;
    facts.rate = print.rate;
    facts.other_rate = other.rate;
    if (is_scheduled) line = step.optimizer->latest_schedule;
  } else if (other.has_rewritten_gradient && !print.has_rewritten_gradient && is_read_by_others_) {
    return;
  } else if (own.rewriter && !other.has_rewritten_gradient) {
    facts.form = FindingForm::Rewritten;
    line = own.rewriter;
  }
  relate_effect(
      inquiry.findings.emplace_back(start_finding(std::move(facts), lines_of(line), weights)),
      step.call);
}

}  // namespace torchblame::detail
