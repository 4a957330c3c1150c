#pragma once

#include <vector>

#include "anomaly/alarms/policy.h"
#include "exceptions/report/diagnosis.h"

namespace torchblame::detail {

/// Logs, raises or hands over each finding that the program has not silenced, once for each code
/// and line. Those behind one that is raised stay in `findings`.
void deliver_findings(Policy& policy, std::vector<Diagnosis>& findings);

}  // namespace torchblame::detail
