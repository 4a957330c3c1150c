#pragma once

#include <span>

#include "anomaly/ops/call.h"

namespace torchblame::detail {

/// Scans some of a call's results, of any size and on any device, and updates their marks.
void scan_results(const Call& call, std::span<const Operand> results);

}  // namespace torchblame::detail
