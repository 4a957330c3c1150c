#pragma once

#include <optional>

#include "anomaly/alarms/alarms.h"

// Looks for harm in the lasting state of models and optimizers.

namespace torchblame::detail {

/// The worst of the non-finite values written to state since the last audit, unless reported.
std::optional<Harm> audit_state();

}  // namespace torchblame::detail
