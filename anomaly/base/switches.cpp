#include "anomaly/base/switches.h"

#include <torch/csrc/autograd/anomaly_mode.h>

#include "exceptions/shared_state.h"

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

}  // namespace torchblame::detail
