#pragma once

#include "anomaly/nonfinite/weight_sizes.h"
#include "exceptions/report/diagnosis.h"

namespace torchblame::detail {

/// Says whether the weights have been growing, in the light of the diagnosis's losses.
void add_growth(Diagnosis& diagnosis, const Sizes& sizes);

/// Adds to the diagnosis of an exception how far the run had come, its losses, and that growth.
void add_run_state(Diagnosis& diagnosis, bool in_backward, bool may_wait);

}  // namespace torchblame::detail
