#include "exceptions/report/growth.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "exceptions/report/history.h"

namespace torchblame::detail {
namespace {

// A weight that starts at zero has not blown up when it reaches an ordinary size.
constexpr double kOrdinarySize = 0.3;
constexpr double kFactorAlone = 30;
constexpr double kFactorWithLoss = 3;
// These two hold for the whole run, and not only for the latest samples.
constexpr double kFactorEver = 1e4;
constexpr double kFactorDespiteLoss = 1e6;
constexpr double kFactorAtOnset = 2;
constexpr double kSpikeFactor = 100;
constexpr double kRaisedFactor = 2;
// With momentum, a step is up to this many times the rate times the gradient.
constexpr double kLargestStep = 20;

using Samples = std::span<const SizeSample>;

struct Rise {
  std::size_t position;
  Samples samples;
  std::size_t onset;  // This is the last sample that has the old size.

  const SizeSample& start() const { return samples[onset]; }
  const SizeSample& next() const { return samples[onset + 1]; }
  bool is_dated() const { return onset > 0 || next().call - start().call <= 2; }
  double first_jump() const {
    return next().weight / std::max<double>(start().weight, kOrdinarySize);
  }
};

Samples finite_part(Samples samples) {
  while (!samples.empty() && !std::isfinite(samples.back().weight))
    samples = samples.first(samples.size() - 1);
  return samples;
}

bool has_fallen(std::span<const double> losses) {
  const auto run = without_bad_tail(losses);
  return run.size() > 1 && run.back() < run.front() - (std::abs(run.front()) / 2);
}

std::optional<Rise> rise_of(std::size_t position, Samples samples, double recent_factor,
                            double lasting_factor) {
  if (samples.size() < 2) return std::nullopt;
  const bool has_gap = samples[1].call - samples[0].call > 2;
  const Samples recent = has_gap ? samples.subspan(1) : samples;
  const double now = samples.back().weight;
  double old =
      std::max<double>(std::ranges::min(recent, {}, &SizeSample::weight).weight, kOrdinarySize);
  if (now < recent_factor * old) {
    old = std::max<double>(samples[0].weight, 1);
    if (now < lasting_factor * old) return std::nullopt;
  }
  std::size_t onset = samples.size() - 2;
  while (onset > 0 && !(samples[onset].weight <= kFactorAtOnset * old)) --onset;
  return Rise{position, samples, onset};
}

double median_gradient(Samples samples) {
  std::vector<float> sizes;
  for (const SizeSample& sample : samples) {
    if (std::isfinite(sample.gradient)) sizes.push_back(sample.gradient);
  }
  if (sizes.size() < 3) return 0;
  const auto middle = sizes.begin() + (std::ssize(sizes) / 2);
  std::ranges::nth_element(sizes, middle);
  return *middle;
}

void find_trigger(WeightGrowth& growth, const Rise& rise) {
  const SizeSample& start = rise.start();
  const auto settle = [&](Trigger trigger, double usual, double then) {
    std::tie(growth.trigger, growth.usual, growth.then) = std::tuple(trigger, usual, then);
  };
  // A gradient that had been growing for some steps is a symptom, and no spike.
  const double usual = median_gradient(rise.samples.first(rise.onset));
  if (usual > 0 && start.gradient > kSpikeFactor * usual &&
      rise.samples[rise.onset - 1].gradient < kRaisedFactor * kRaisedFactor * usual)
    return settle(Trigger::Spike, usual, start.gradient);
  const double reach = kLargestStep * start.rate * std::fmax(start.gradient, 1);
  if (!(rise.next().weight - start.weight <= reach)) return;
  const auto earliest = std::ranges::find_if(
      rise.samples, [](const SizeSample& each) { return std::isfinite(each.rate); });
  settle(start.rate > kRaisedFactor * earliest->rate ? Trigger::RaisedRate : Trigger::Rate,
         earliest->rate, start.rate);
}

}  // namespace

std::optional<WeightGrowth> find_growth(std::span<const SizeHistory> weights,
                                        std::span<const double> losses, bool has_exploded) {
  double recent_factor = find_divergence(losses) ? kFactorWithLoss : kFactorAlone;
  double lasting_factor = kFactorEver;
  if (has_fallen(losses)) recent_factor = lasting_factor = kFactorDespiteLoss;
  if (has_exploded) {
    recent_factor = kFactorWithLoss;
    lasting_factor = kFactorAlone;
  }
  std::vector<Rise> rises;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (const auto rise = rise_of(i, finite_part(weights[i]), recent_factor, lasting_factor))
      rises.push_back(*rise);
  }
  if (rises.empty()) return std::nullopt;
  std::ranges::sort(
      rises, {}, [](const Rise& each) { return std::pair(each.start().call, -each.first_jump()); });
  const Rise& leader = rises[0];
  WeightGrowth growth{.leader = leader.position,
                      .has_grown_first = leader.is_dated() && rises.size() > 1 &&
                                         rises[1].start().call > leader.start().call,
                      .grown = std::ssize(rises),
                      .total = std::ssize(weights),
                      .from = leader.start().weight,
                      .to = leader.samples.back().weight};
  if (leader.is_dated()) {
    growth.since = leader.start().call;
    find_trigger(growth, leader);
  }
  return growth;
}

}  // namespace torchblame::detail
