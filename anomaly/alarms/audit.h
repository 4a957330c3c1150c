#pragma once

#include <optional>

#include "anomaly/alarms/alarms.h"

// Looks for harm in the lasting state of models and optimizers.

namespace torchblame::detail {

/// The worst of the non-finite values written to state since the last audit, unless reported.
/// Unless the audit `is_due` now, values from lines that have so far been harmless may wait for a
/// later one.
std::optional<Harm> audit_state(bool is_due);

}  // namespace torchblame::detail
