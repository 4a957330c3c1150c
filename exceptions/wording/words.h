#pragma once

#include <string>

#include "exceptions/report/diagnosis.h"

namespace torchblame::detail {

/// Makes every sentence of a report. It reads nothing but `diagnosis`.
Report put_into_words(Diagnosis diagnosis);

/// What torch's own anomaly mode would warn of, for a node that failed after its scope had closed.
std::string forward_call_text(const std::string& node, Frames forward);

}  // namespace torchblame::detail
