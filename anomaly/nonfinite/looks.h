#pragma once

#include <span>
#include <vector>

#include "anomaly/nonfinite/origin.h"
#include "anomaly/ops/op_info.h"
#include "anomaly/tensors/tensors.h"

// Remembers where the program has looked at a non-finite value, which may show that it deals with
// it.

namespace torchblame::detail {

/// Takes note that `call` tests, repairs or reads these values. `is_known` says that their marks
/// are up to date.
void note_look(const Call& call, const Memory& memory, bool is_known);

/// The latest looks at the values from `origins`, and every recent one at values that had not been
/// scanned in time.
std::vector<Look> looks_at(std::span<const OriginPtr> origins);

}  // namespace torchblame::detail
