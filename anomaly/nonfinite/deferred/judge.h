#pragma once

#include <chrono>
#include <optional>

#include "anomaly/nonfinite/deferred/entry.h"

namespace torchblame::detail {

/// How much may be done to trace the bad values of a journal.
struct Effort {
  bool is_for_harm = false;
  bool has_devices = true;  ///< This is false once a context has died.
  /// No op is run again after this moment.
  std::chrono::steady_clock::time_point deadline;
};

/// Drops the marks of what an entry has left or found finite.
void drop_stale_marks(Entry& entry);

/// Applies the blame rule, in the order of time, to each use that is known to be bad and to those
/// that it came from. That marks their storages, as it would have had each result been scanned.
void judge(const Entries& entries, const Effort& effort);

/// Waits for the results of an op on a GPU and judges them alone, outside the journal.
void judge_at_once(Call& call, const Arguments& arguments);

}  // namespace torchblame::detail
