#pragma once

#include <optional>

#include "anomaly/explain/raised.h"
#include "anomaly/graph/nodes.h"
#include "anomaly/record/node_trace.h"

namespace torchblame::detail {

/// Fills `diagnosis` and returns true for autograd's three classic errors: a saved tensor that was
/// overwritten, a graph that was freed, and an output that has no graph.
bool explain_classic_error(Diagnosis& diagnosis, const Raised& raised,
                           const BackwardRequest& request, const std::optional<NodeFailure>& node);

}  // namespace torchblame::detail
