#pragma once

#include <span>
#include <vector>

#include "anomaly/ops/call.h"
#include "anomaly/provenance/origin.h"

// Remembers where the program has looked at a non-finite value, which may show that it deals with
// it.

namespace torchblame::detail {

/// Takes note of a call that tests, repairs or reads its operands, if they may not be finite.
[[gnu::noinline]] void note_look(const Call& call);

/// The latest looks at the values from `origins`. Which values an op on a GPU has seen is not known
/// in time, so every recent look at a GPU's tensor is among them.
std::vector<Look> looks_at(std::span<const OriginPtr> origins);

}  // namespace torchblame::detail
