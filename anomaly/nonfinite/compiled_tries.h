#pragma once

#include "anomaly/nonfinite/inside_compiled.h"
#include "anomaly/ops/call.h"

namespace torchblame::detail {

/// Runs a compiled call on the CPU again that has just returned bad values, unless that is of no
/// use or has been done too often.
Repetition repeat_finished_call(const Call& call);

}  // namespace torchblame::detail
