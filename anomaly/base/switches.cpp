#include "anomaly/base/switches.h"

#include <torch/csrc/autograd/anomaly_mode.h>

#include <algorithm>

#include "anomaly/base/shared_state.h"

namespace torchblame::detail {
namespace {

using torch::autograd::AnomalyMode;

std::atomic<bool> tracing_nodes{false};
std::atomic<bool> seeking_findings{false};
std::atomic<TorchSwitch> program_switch{{false, true}};

// Whoever changes either of the two above holds this, so that torch's flags agree with them.
struct TorchFlags {
  static void write() {
    const TorchSwitch wanted = program_switch;
    if (tracing_nodes) {
      AnomalyMode::set_enabled(true, wanted.enabled && wanted.check_nan);
    } else {
      AnomalyMode::set_enabled(wanted.enabled, wanted.check_nan);
    }
  }
};

constexpr int kScannedSteps = 2;

std::atomic<bool> each_result{true};

}  // namespace

bool is_tracing_nodes() {
  return tracing_nodes.load(std::memory_order_relaxed);
}

void set_tracing_nodes(bool on) {
  const Locked<TorchFlags> flags;
  if (on || !AnomalyMode::is_enabled()) {
    program_switch = {AnomalyMode::is_enabled(), AnomalyMode::should_check_nan()};
  }
  tracing_nodes = on;
  flags->write();
}

bool is_seeking_findings() {
  return seeking_findings.load(std::memory_order_relaxed);
}

void set_seeking_findings(bool on) {
  seeking_findings = on;
}

TorchSwitch torch_switch() {
  if (is_tracing_nodes()) return program_switch.load(std::memory_order_relaxed);
  return {AnomalyMode::is_enabled(), AnomalyMode::should_check_nan()};
}

void set_torch_switch(TorchSwitch state) {
  const Locked<TorchFlags> flags;
  program_switch = state;
  flags->write();
}

void restore_torch_flag() {
  if (AnomalyMode::is_enabled() || !is_tracing_nodes()) return;
  set_torch_switch({false, AnomalyMode::should_check_nan()});
}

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
