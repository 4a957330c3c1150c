#pragma once

#include <vector>

#include "exceptions/diagnosis.h"

// Some findings hold only if no optimizer goes on to change a weight. They wait here for the end of
// the scope, which the thread that has trained may not live to see.

namespace torchblame::detail {

void report_if_idle_to_the_end(Diagnosis finding);

/// Whoever has seen an optimizer work takes them too, and drops them.
std::vector<Diagnosis> take_findings_of_idle_runs();

}  // namespace torchblame::detail
