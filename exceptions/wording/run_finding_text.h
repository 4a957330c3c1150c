#pragma once

#include "exceptions/wording/draft.h"

// Words the findings that are about a run as a whole, and not about the graph of one step.

namespace torchblame::detail {

void word_diverging(Draft& draft, const FindingFacts& finding, const Evidence& evidence);
/// `weights` names those that differ.
void word_drift(Draft& draft, const FindingFacts& finding, const Blame& blame,
                const std::string& weights);
void word_wrong_mode(Draft& draft, const FindingFacts& finding);
void word_repeated_data(Draft& draft, const FindingFacts& finding);

}  // namespace torchblame::detail
