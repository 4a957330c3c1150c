#include "anomaly/base/progress.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <list>

#include "anomaly/base/own_record.h"
#include "anomaly/base/shared_state.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxCallSites = 16;
constexpr std::size_t kMaxLosses = 256;

struct LossHistory {
  std::uint64_t call_site;
  std::deque<double> losses;
};

struct LossHistories {
  std::list<LossHistory> latest_first;
};

class Counter {
 public:
  void add() { ++total_; }
  std::int64_t total() const { return total_.load(std::memory_order_relaxed); }
  std::int64_t in_run() const { return total() - before_run_.load(std::memory_order_relaxed); }
  void end_run() { before_run_ = total(); }

 private:
  std::atomic<std::int64_t> total_{0};
  std::atomic<std::int64_t> before_run_{0};
};

Counter backward_calls;
Counter optimizer_steps;
std::atomic<int> counted_passes{0};
std::atomic<std::uint64_t> ticks{0};

}  // namespace

std::uint64_t next_tick() {
  return ++ticks;
}

std::uint64_t latest_tick() {
  return ticks.load(std::memory_order_acquire);
}

Progress run_progress() {
  return {backward_calls.in_run(), optimizer_steps.in_run()};
}

Progress total_progress() {
  return {backward_calls.total(), optimizer_steps.total()};
}

void count_backward_call() {
  backward_calls.add();
}

void count_optimizer_step() {
  optimizer_steps.add();
}

CountedPass::CountedPass() {
  ++counted_passes;
}

CountedPass::~CountedPass() {
  --counted_passes;
}

bool CountedPass::is_any_running() {
  return counted_passes.load(std::memory_order_relaxed) > 0;
}

void end_run() {
  backward_calls.end_run();
  optimizer_steps.end_run();
  forget_losses();
}

void record_loss(std::uint64_t call_site, double loss) {
  const Locked<LossHistories> histories;
  std::list<LossHistory>& all = histories->latest_first;
  if (const auto own = std::ranges::find(all, call_site, &LossHistory::call_site);
      own != all.end()) {
    all.splice(all.begin(), all, own);
  } else {
    all.push_front({call_site, {}});
    if (all.size() > kMaxCallSites) all.pop_back();
  }
  std::deque<double>& losses = all.front().losses;
  losses.push_back(loss);
  if (losses.size() > kMaxLosses) losses.pop_front();
  if (ProcessRecord* record = own_record()) {
    record->losses.clear();
    const auto kept =
        static_cast<std::ptrdiff_t>(std::min(losses.size(), record->losses.capacity()));
    std::for_each(losses.end() - kept, losses.end(),
                  [&](double each) { record->losses.push_back(each); });
  }
}

std::vector<double> latest_losses() {
  const Locked<LossHistories> histories;
  if (histories->latest_first.empty()) return {};
  const std::deque<double>& losses = histories->latest_first.front().losses;
  return {losses.begin(), losses.end()};
}

void forget_losses() {
  Locked<LossHistories>()->latest_first.clear();
}

}  // namespace torchblame::detail
