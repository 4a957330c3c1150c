#pragma once

#include "anomaly/makers/history.h"
#include "anomaly/makers/lead.h"

namespace torchblame::detail {

/// Follows a tensor's values back through copies and selections, to the op that computed them.
std::optional<Lead> follow_values(const History& history, Sight sight);

/// The op that has rounded a small value to 0, if the zeros of a tensor can come from no other.
const Making* find_underflow(const History& history, Sight sight);

}  // namespace torchblame::detail
