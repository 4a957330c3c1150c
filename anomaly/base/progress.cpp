#include "anomaly/base/progress.h"

#include <atomic>

#include "anomaly/base/losses.h"

namespace torchblame::detail {
namespace {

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

}  // namespace torchblame::detail
