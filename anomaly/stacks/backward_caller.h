#pragma once

#include "anomaly/stacks/trace.h"

namespace torchblame::detail {

/// The stack of the latest call of `backward` or `grad`. A device's nodes run on an engine thread,
/// which has no frames of its own to give to the nodes that it makes.
Trace backward_caller();
void set_backward_caller(Trace trace);

}  // namespace torchblame::detail
