#pragma once

#include <vector>

#include "anomaly/findings/detector.h"
#include "exceptions/report/diagnosis.h"

namespace torchblame::detail {

/// Adds a finding for each line whose NaN left torch at least `age` optimizer steps ago, and has
/// not been tested since. It needs no survey, as every NaN has its origin anyway.
void find_escaped_nans(Inquiry& inquiry, std::int64_t age);

// Some findings hold only if no optimizer goes on to change a weight. They wait here for the end of
// the scope, which the thread that has trained may not live to see.

void report_if_idle_to_the_end(Diagnosis finding);

/// Whoever has seen an optimizer work takes them too, and drops them.
std::vector<Diagnosis> take_findings_of_idle_runs();

}  // namespace torchblame::detail
