#pragma once

#include "anomaly/graph/trail.h"

namespace torchblame::detail {

/// Follows a tensor's values back through copies and selections, to the op that computed them.
std::optional<TrailEnd> follow_values(TensorRead read);

/// The op that has rounded a small value to 0, if the zeros of a tensor can come from no other.
const Value* find_underflow(TensorRead read);

}  // namespace torchblame::detail
