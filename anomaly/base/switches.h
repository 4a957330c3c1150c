#pragma once

#include <atomic>

#include "torchblame/options.h"

// What is being watched. Every layer reads these switches, and the open scopes set them.

namespace torchblame::detail {

/// Nodes are given traces while any scope is open.
bool is_tracing_nodes();

/// Also writes torch's real anomaly flag, which must be on for torch to ask for traces.
void set_tracing_nodes(bool on);

/// Says whether an op's kernel has anything to do, in one word that it can test at once.
class OpGate {
  static constexpr int kScanning = 1;
  static constexpr int kOneUnfinishedTrace = 2;
  static constinit inline std::atomic<int> reasons_{0};
  friend bool is_op_gate_open();
  friend bool is_scanning_ops();
  friend bool exchange_scanning_ops(bool on);
  friend void count_unfinished_trace(int change);
};

inline bool is_op_gate_open() {
  return OpGate::reasons_.load(std::memory_order_relaxed) != 0;
}

/// Ops are observed, and their results scanned, while the newest scope has `check_nan`.
inline bool is_scanning_ops() {
  return (OpGate::reasons_.load(std::memory_order_relaxed) & OpGate::kScanning) != 0;
}

inline bool exchange_scanning_ops(bool on) {
  const int before = on ? OpGate::reasons_.fetch_or(OpGate::kScanning)
                        : OpGate::reasons_.fetch_and(~OpGate::kScanning);
  return (before & OpGate::kScanning) != 0;
}

inline void count_unfinished_trace(int change) {
  OpGate::reasons_ += change * OpGate::kOneUnfinishedTrace;
}

/// Findings are looked for while the newest scope watches ops, and has not switched them off.
bool is_seeking_findings();
void set_seeking_findings(bool on);

/// torch's anomaly flags as the program has set them. While we trace nodes, the real flag stays on.
struct TorchSwitch {
  bool enabled;
  bool check_nan;
};
TorchSwitch torch_switch();
void set_torch_switch(TorchSwitch state);

/// Takes note if the real flag was switched off behind our back, and switches it on again.
void restore_torch_flag();

// Says which ops have their results scanned as they run.

/// The open scopes set this.
void set_scan_mode(ScanMode mode);

class CpuSchedule {
  static constinit inline std::atomic<bool> is_journaled_{false};
  friend bool is_cpu_journaled();
  friend struct Schedule;
};

/// True if ops on the CPU are written to the journal and not scanned. A GPU's are always written.
inline bool is_cpu_journaled() {
  return CpuSchedule::is_journaled_.load(std::memory_order_relaxed);
}

/// True if each result that is written to the journal is also scanned.
bool scans_each_result();

/// Has every op scanned up to the end of the next two backward calls, as at the start of the
/// process. That shows which lines make non-finite values routinely, and what data holds them.
void scan_next_steps();

/// Counts one of those steps.
void count_scanned_step();
void stop_scanning_steps();

}  // namespace torchblame::detail
