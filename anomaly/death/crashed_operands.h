#pragma once

#include "anomaly/ops/call.h"
#include "exceptions/report/process_record.h"

// The operands of the op in which a process has crashed. Both functions are only for a copy of it.

namespace torchblame::detail {

/// Writes down their forms, and looks for a flaw that would explain the crash.
void record_operands(const Call& call, RecordedSignal& signal);

/// Adds the lines that have made them.
void record_makers(RecordedSignal& signal);

}  // namespace torchblame::detail
