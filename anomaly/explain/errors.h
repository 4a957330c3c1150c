#pragma once

#include "anomaly/autograd/backward_request.h"
#include "anomaly/explain/raised.h"

// Reports on other people's exceptions.

namespace torchblame::detail {

Report explain_error(const Raised& raised);

Report explain_backward_error(const Raised& raised, const BackwardRequest& request,
                              const Trace& call);

}  // namespace torchblame::detail
