#pragma once

#include <string>

#include "exceptions/wording/draft.h"

namespace torchblame::detail {

void word_finding(Draft& draft, const Diagnosis& diagnosis);

/// The label of the line at which a finding's fault takes effect.
std::string effect_label(const FindingFacts& finding);

}  // namespace torchblame::detail
