#pragma once

#include <atomic>

// What is being watched. Every layer reads these switches, and the open scopes set them.

namespace torchblame::detail {

/// Nodes are given traces while any scope is open.
bool is_tracing_nodes();

/// Also writes torch's real anomaly flag, which must be on for torch to ask for traces.
void set_tracing_nodes(bool on);

/// Ops are observed, and their results scanned, while the newest scope has `check_nan`.
class ScanningOps {
  static constinit inline std::atomic<bool> is_on_{false};
  friend bool is_scanning_ops();
  friend bool exchange_scanning_ops(bool on);
};

inline bool is_scanning_ops() {
  return ScanningOps::is_on_.load(std::memory_order_relaxed);
}

inline bool exchange_scanning_ops(bool on) {
  return ScanningOps::is_on_.exchange(on);
}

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
