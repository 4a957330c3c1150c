#pragma once

#include "anomaly/ops/call.h"

namespace torchblame::detail {

/// Takes note of a call that tests, repairs or reads its operands, if they may not be finite.
[[gnu::noinline]] void observe_look(const Call& call);

}  // namespace torchblame::detail
