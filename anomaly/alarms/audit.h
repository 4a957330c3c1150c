#pragma once

#include <optional>

#include "anomaly/alarms/alarms.h"
#include "anomaly/nonfinite/marks.h"

// Looks for harm in the lasting state of models and optimizers.

namespace torchblame::detail {

/// The worst of the non-finite values written to state since the last audit, unless reported.
/// Unless the audit `is_due` now, values from lines that have so far been harmless may wait for a
/// later one.
std::optional<Harm> audit_state(bool is_due);

/// The harm of a value that `written` has just been given, if it is a weight and that is news. The
/// next audit still finds it. `is_leaf` says that its storage is known to be that of a leaf.
std::optional<Harm> damage_to_weight(const Suspect& suspect, const at::Tensor& written,
                                     bool is_leaf);

}  // namespace torchblame::detail
