#pragma once

#include <string>

#include "exceptions/wording/draft.h"

namespace torchblame::detail {

/// Words a report of the kind `non_finite`.
void word_non_finite(Draft& draft, const Diagnosis& diagnosis);

/// The label of the line at which the harm was found.
std::string harm_label(const HarmFacts& harm);

/// The label of the line at which an alarm that had been held was raised.
std::string deadline_label(const HarmFacts& harm);

}  // namespace torchblame::detail
