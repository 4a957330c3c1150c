#pragma once

#include "anomaly/nonfinite/origin.h"
#include "anomaly/tensors/storages.h"

// Without this record, a value that an op made in an earlier step would seem to come from outside.

namespace torchblame::detail {

/// Notes the last write to a storage that has outlived its step, and that no scan has read.
void note_unscanned(const WeakStorage& storage, const OpInfo& op, const Context& context);

/// If the storage has had such a write, that is the best guess for an unmarked value in it.
OriginPtr guess_from_unscanned(const Region& region, NonFinite kind);

}  // namespace torchblame::detail
