#pragma once

#include "anomaly/explain/raised.h"
#include "anomaly/graph/nodes.h"

// Explains the exceptions of torch and of the program.

namespace torchblame::detail {

Diagnosis explain_error(Raised raised);

Diagnosis explain_backward_error(const Raised& raised, const BackwardRequest& request,
                                 const Trace& call);

/// The error has left a function that compiled code has called back for this `line`.
void relate_callback(Diagnosis& diagnosis, const Place& line);

}  // namespace torchblame::detail
