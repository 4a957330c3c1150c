#include "anomaly/base/scan_schedule.h"

#include <algorithm>

#include "exceptions/shared_state.h"

namespace torchblame::detail {
namespace {

constexpr int kScannedSteps = 2;

std::atomic<bool> each_result{true};

}  // namespace

// Whoever changes the mode or the count holds this, so that the switches agree with them.
struct Schedule {
  ScanMode mode = ScanMode::Auto;
  int steps_to_scan = kScannedSteps;

  void apply() const {
    each_result = mode == ScanMode::EveryOp || steps_to_scan > 0;
    CpuSchedule::is_journaled_ = mode == ScanMode::AtBackward && !each_result && !in_forked_child();
  }

  // A forked child is mostly a loader's worker, which no backward pass would ever catch up with.
  static void scan_in_child() { CpuSchedule::is_journaled_ = false; }
};

namespace {

[[maybe_unused]] const bool scans_in_child = on_fork(Schedule::scan_in_child);

void count_steps(int change) {
  const Locked<Schedule> schedule;
  schedule->steps_to_scan = std::clamp(schedule->steps_to_scan + change, 0, kScannedSteps);
  schedule->apply();
}

}  // namespace

void set_scan_mode(ScanMode mode) {
  const Locked<Schedule> schedule;
  schedule->mode = mode;
  schedule->apply();
}

bool scans_each_result() {
  return each_result.load(std::memory_order_relaxed);
}

void scan_next_steps() {
  count_steps(kScannedSteps);
}

void count_scanned_step() {
  if (scans_each_result()) count_steps(-1);
}

void stop_scanning_steps() {
  count_steps(-kScannedSteps);
}

}  // namespace torchblame::detail
