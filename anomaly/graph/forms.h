#pragma once

#include "anomaly/graph/trail.h"

namespace torchblame::detail {

/// Follows the dtype, the device or the shape that an operand was rejected for, or its being an
/// inference tensor, back to the call that introduced it.
std::optional<TrailEnd> follow_form(const TensorRead& operand, const Offender& offender);

}  // namespace torchblame::detail
