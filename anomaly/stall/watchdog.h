#pragma once

#include <cstdint>

#include "exceptions/report/job_record.h"

// The one thread that a rank or a loader's worker gets. It notes where a process stands that makes
// no progress, and never takes the GIL, which that process may hold for ever.

namespace torchblame::detail {

/// What the program's language has decided after a look at a stalled job.
struct LookResult {
  double seconds_to_next;
  bool is_job_on_this_machine;  ///< The ranks then read each other's records, and need no store.
};

/// `look` is called on a thread of its own, and may wait.
void watch_rank(LookResult (*look)());
void watch_worker();

/// Stops the watchdog, and leaves the record as it is from then on. Unless the job is on this
/// machine, the rank's account is left in the store.
void leave_job(Leaving how, bool is_job_on_this_machine);

}  // namespace torchblame::detail
