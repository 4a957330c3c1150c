#include "cuda_assert/runtime/mailbox.h"

#include <algorithm>
#include <utility>

namespace torchblame::detail {
namespace {

constexpr abi::Word kLaunchesPerSweep = 256;

abi::Word acquire(const abi::Word& word) {
  return __atomic_load_n(&word, __ATOMIC_ACQUIRE);
}

}  // namespace

Mailbox::Mailbox(const Device& device)
    : pages_(device.map_pages(sizeof(abi::Mailbox))),
      mailbox_(*static_cast<abi::Mailbox*>(pages_.host)),
      counters_(static_cast<abi::Counters*>(device.allocate_zeros(sizeof(abi::Counters)))) {}

abi::Launch Mailbox::register_check(CheckInfo check, Stream stream) {
  const auto known = check.is_captured ? lane_of_stream_.end() : lane_of_stream_.find(stream);
  const int lane = known == lane_of_stream_.end() ? static_cast<int>(lanes_.size()) : known->second;
  if (known == lane_of_stream_.end()) {
    if (lane == abi::kMaxLanes)
      throw GpuFault("there are more than 4096 streams and captured checks");
    lanes_.push_back({stream, check.is_captured, {}});
    if (!check.is_captured) lane_of_stream_[stream] = lane;
  }
  const abi::Ring fatal = check.index_limit ? abi::kBadIndex : abi::kTrap;
  const abi::Launch launch{
      static_cast<abi::Mailbox*>(pages_.device),
      counters_,
      (++launches_ * abi::kMaxLanes) + static_cast<abi::Word>(lane),
      lane,
      check.index_limit || check.on_fail == OnFail::Trap ? fatal : abi::kOrdinary,
      check.on_fail == OnFail::Warn};
  lanes_[static_cast<std::size_t>(lane)].checks.emplace_back(launch.id, std::move(check));
  return launch;
}

void Mailbox::withdraw(const abi::Launch& launch) {
  lanes_[static_cast<std::size_t>(launch.lane)].checks.pop_back();
}

const CheckInfo* Mailbox::find(abi::Word id) const {
  if (id % abi::kMaxLanes >= lanes_.size()) return nullptr;
  const auto& checks = lanes_[id % abi::kMaxLanes].checks;
  const auto found =
      std::ranges::lower_bound(checks, id, {}, [](const auto& each) { return each.first; });
  return found != checks.end() && found->first == id ? &found->second : nullptr;
}

// Two streams may complete their records out of order, so each is read as soon as it is ready.
void Mailbox::read_ring(abi::Ring ring, std::vector<Arrival>& arrivals) {
  abi::Word consumed = mailbox_.consumed[ring];
  const abi::Word end = consumed + abi::kRingLength;
  for (abi::Word number = consumed; number < end; ++number) {
    const abi::Record& record = mailbox_.rings[ring][number % abi::kRingLength];
    if (acquire(record.ready) != number + 1) continue;
    if (number == consumed) ++consumed;
    if (std::exchange(read_[ring][number % abi::kRingLength], number + 1) == number + 1) continue;
    CheckFailure failure{record.count, static_cast<std::int64_t>(record.first)};
    std::ranges::copy(record.values, failure.values.begin());
    if (const CheckInfo* check = find(record.id)) arrivals.push_back({ring, *check, failure});
  }
  __atomic_store_n(&mailbox_.consumed[ring], consumed, __ATOMIC_RELEASE);
}

void Mailbox::read_dropped(std::size_t lane, std::vector<Arrival>& arrivals) {
  const abi::LaneReport& report = mailbox_.lanes[lane];
  for (std::size_t kind = 0; kind < 2; ++kind) {
    const abi::Word total = acquire(report.dropped[kind]);
    const abi::Word fresh = total - std::exchange(lanes_[lane].dropped_seen[kind], total);
    const CheckInfo* check = fresh == 0 ? nullptr : find(acquire(report.dropped_id[kind]));
    if (check != nullptr) arrivals.push_back({abi::kOrdinary, *check, {.dropped = fresh}});
  }
}

std::vector<Arrival> Mailbox::collect(bool thorough) {
  constexpr std::array kRings{abi::kOrdinary, abi::kTrap, abi::kBadIndex};
  const auto has_news = [&](abi::Ring ring) {
    const abi::Word next = mailbox_.consumed[ring];
    return acquire(mailbox_.rings[ring][next % abi::kRingLength].ready) == next + 1;
  };
  std::vector<Arrival> arrivals;
  if (!thorough && launches_ < launches_at_sweep_ + kLaunchesPerSweep &&
      std::ranges::none_of(kRings, has_news)) {
    return arrivals;
  }
  launches_at_sweep_ = launches_;
  // Read first: whatever had finished by now has left its record by now.
  std::vector<abi::Word> finished;
  finished.reserve(lanes_.size());
  for (std::size_t lane = 0; lane < lanes_.size(); ++lane) {
    finished.push_back(acquire(mailbox_.lanes[lane].finished));
  }
  for (const abi::Ring ring : kRings) read_ring(ring, arrivals);
  for (std::size_t lane = 0; lane < lanes_.size(); ++lane) {
    read_dropped(lane, arrivals);
    auto& checks = lanes_[lane].checks;
    while (!lanes_[lane].is_captured && !checks.empty() && checks.front().first <= finished[lane]) {
      checks.pop_front();
    }
  }
  return arrivals;
}

std::vector<Stream> Mailbox::busy_streams() const {
  std::vector<Stream> streams;
  for (std::size_t i = 0; i < lanes_.size(); ++i) {
    const Lane& lane = lanes_[i];
    if (!lane.is_captured && !lane.checks.empty() &&
        lane.checks.back().first > acquire(mailbox_.lanes[i].finished)) {
      streams.push_back(lane.stream);
    }
  }
  return streams;
}

}  // namespace torchblame::detail
