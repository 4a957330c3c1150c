#pragma once

#include <atomic>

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

}  // namespace torchblame::detail
