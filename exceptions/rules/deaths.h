#pragma once

#include <cstdint>
#include <optional>

#include "exceptions/report/diagnosis.h"
#include "exceptions/report/process_record.h"

namespace torchblame::detail {

/// What the reader of a record has found out since the death.
struct Aftermath {
  int signal = 0;  ///< The parent has seen the process end by this.
  std::int64_t kills_for_memory = 0;
  double seconds_since = 0;  ///< This much time has passed since the process was last active.
  std::optional<Diagnosis> search;  ///< This is `ProcessRecord::search`, parsed.
  TORCHBLAME_FIELDS(signal, kills_for_memory, seconds_since, search)
};

/// Decides which line, if any, a record gives reason to blame. The places have no source yet.
Diagnosis explain_death(const ProcessRecord& record, const Aftermath& aftermath);

}  // namespace torchblame::detail
