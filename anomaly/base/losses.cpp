#include "anomaly/base/losses.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <deque>
#include <list>
#include <utility>

#include "anomaly/base/own_record.h"
#include "anomaly/base/shared_state.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxCallSites = 16;
constexpr std::size_t kMaxLosses = 256;
constexpr std::size_t kMaxSamples = 8;
constexpr std::int64_t kFirstLosses = 8;
constexpr double kSpikeFactor = 20;
// A loss has exploded if it has reached the first factor, and stays above the second.
constexpr double kPeakFactor = 1000;
constexpr double kLastingFactor = 30;
constexpr std::int64_t kLastingCalls = 16;

struct LossHistory {
  std::uint64_t call_site;
  std::deque<double> losses;
  std::int64_t ordinary_losses = 0;
  double first_size = 0;  // None of the first few ordinary losses was larger.
  std::optional<Explosion> explosion;
  std::int64_t calls_to_tell = kLastingCalls;
};

struct LossHistories {
  LossHistory& put_first(std::uint64_t call_site) {
    const auto own = std::ranges::find(latest_first, call_site, &LossHistory::call_site);
    if (own != latest_first.end()) {
      latest_first.splice(latest_first.begin(), latest_first, own);
    } else {
      latest_first.push_front({call_site});
      if (latest_first.size() > kMaxCallSites) latest_first.pop_back();
    }
    return latest_first.front();
  }

  std::list<LossHistory> latest_first;
  std::optional<Spike> largest_spike;
  std::optional<Explosion> untold;
};

std::atomic<bool> has_untold_explosion{false};

Spike spike_of(double loss, double usual, std::int64_t backward_call, const Batch* batch) {
  Spike spike{backward_call, loss, usual};
  if (batch == nullptr) return spike;
  const std::span listed =
      std::span(batch->indices).first(std::min(batch->indices.size(), kMaxSamples));
  spike.samples.assign(listed.begin(), listed.end());
  spike.unlisted_samples = std::ssize(batch->indices) - std::ssize(listed);
  return spike;
}

void copy_to_record(const std::deque<double>& losses) {
  ProcessRecord* record = own_record();
  if (record == nullptr) return;
  record->losses.clear();
  const auto kept = static_cast<std::ptrdiff_t>(std::min(losses.size(), record->losses.capacity()));
  std::for_each(losses.end() - kept, losses.end(),
                [&](double each) { record->losses.push_back(each); });
}

void copy_to_record(const Spike& spike) {
  ProcessRecord* record = own_record();
  if (record == nullptr) return;
  record->spike = {spike.backward_call, spike.loss, spike.usual, {}, spike.unlisted_samples};
  for (const std::string& sample : spike.samples) {
    record->spike.samples.push_back({});
    record->spike.samples.items().back().set(sample);
  }
}

void look_for_spike(LossHistories& all, const LossHistory& own, double loss, std::int64_t call,
                    const Batch* batch) {
  const double usual = typical_size(std::vector(own.losses.begin(), own.losses.end()));
  const auto& largest = all.largest_spike;
  if (usual == 0 || loss < kSpikeFactor * usual ||
      (largest && loss / usual <= largest->loss / largest->usual))
    return;
  copy_to_record(all.largest_spike.emplace(spike_of(loss, usual, call, batch)));
}

void follow_explosion(LossHistories& all, LossHistory& own, double loss, std::int64_t call,
                      const Batch* batch) {
  if (own.first_size == 0 || loss <= kLastingFactor * own.first_size) {
    own.explosion.reset();
    own.calls_to_tell = kLastingCalls;
    if (own.ordinary_losses++ < kFirstLosses)
      own.first_size = std::max(own.first_size, std::abs(loss));
    return;
  }
  Explosion& explosion =
      own.explosion ? *own.explosion
                    : own.explosion.emplace(Explosion{spike_of(loss, own.first_size, call, batch)});
  explosion.peak = std::max(explosion.peak, loss);
  if (++explosion.calls < own.calls_to_tell || explosion.peak < kPeakFactor * own.first_size)
    return;
  own.calls_to_tell = 4 * explosion.calls;
  all.untold = explosion;
  has_untold_explosion = true;
}

}  // namespace

void record_loss(std::uint64_t call_site, double loss, std::int64_t backward_call,
                 const Batch* batch) {
  const Locked<LossHistories> all;
  LossHistory& own = all->put_first(call_site);
  if (std::isfinite(loss)) {
    if (!own.losses.empty() && loss > own.first_size && loss > 2 * std::abs(own.losses.back()))
      look_for_spike(*all, own, loss, backward_call, batch);
    follow_explosion(*all, own, loss, backward_call, batch);
  }
  own.losses.push_back(loss);
  if (own.losses.size() > kMaxLosses) own.losses.pop_front();
  copy_to_record(own.losses);
}

std::vector<double> latest_losses() {
  const Locked<LossHistories> histories;
  if (histories->latest_first.empty()) return {};
  const std::deque<double>& losses = histories->latest_first.front().losses;
  return {losses.begin(), losses.end()};
}

std::optional<Spike> largest_spike() {
  return Locked<LossHistories>()->largest_spike;
}

std::optional<Explosion> take_explosion() {
  if (!has_untold_explosion.load(std::memory_order_relaxed)) return std::nullopt;
  has_untold_explosion = false;
  return std::exchange(Locked<LossHistories>()->untold, std::nullopt);
}

void forget_losses() {
  *Locked<LossHistories>() = {};
}

}  // namespace torchblame::detail
