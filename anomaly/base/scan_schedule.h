#pragma once

#include <atomic>

#include "torchblame/options.h"

// Says which ops have their results scanned as they run.

namespace torchblame::detail {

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
