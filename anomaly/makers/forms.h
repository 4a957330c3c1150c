#pragma once

#include "anomaly/makers/history.h"
#include "anomaly/makers/lead.h"

namespace torchblame::detail {

/// Follows the dtype, the device or the shape that an operand was rejected for, or its being an
/// inference tensor, back to the call that introduced it.
std::optional<Lead> follow_form(const History& history, const Sight& operand,
                                const Offender& offender);

}  // namespace torchblame::detail
