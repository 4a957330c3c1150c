#pragma once

#include "anomaly/findings/detector.h"

namespace torchblame::detail {

/// Adds a finding for each line whose NaN left torch at least `age` optimizer steps ago, and has
/// not been tested since. It needs no survey, as every NaN has its origin anyway.
void find_escaped_nans(Inquiry& inquiry, std::int64_t age);

}  // namespace torchblame::detail
