#pragma once

#include "anomaly/explain/raised.h"
#include "anomaly/graph/nodes.h"

// Explains the exceptions of torch and of the program.

namespace torchblame::detail {

Diagnosis explain_error(const Raised& raised);

Diagnosis explain_backward_error(const Raised& raised, const BackwardRequest& request,
                                 const Trace& call);

}  // namespace torchblame::detail
