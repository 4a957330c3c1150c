#pragma once

#include "anomaly/graph/nodes.h"
#include "anomaly/nonfinite/origin.h"

namespace torchblame::detail {

/// True for a 0 * inf or a 0 / 0 in backward whose zero is the gradient of a branch that was left
/// out.
bool is_in_unselected_branch(const Origin& origin, Edges roots);

}  // namespace torchblame::detail
