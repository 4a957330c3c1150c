#pragma once

#include "anomaly/findings/detector.h"

namespace torchblame::detail {

/// Adds a finding if the loss has exploded and the weights have grown with it. It needs no survey,
/// as both have a history anyway. The optimizer is the one that is about to step.
void find_diverging(Inquiry& inquiry, const OptimizerRecord& optimizer);

}  // namespace torchblame::detail
