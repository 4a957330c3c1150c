#pragma once

// Speaks of the operands that torch has rejected, and of where they come from.

#include <string>

#include "exceptions/wording/draft.h"

namespace torchblame::detail {

/// "target is float32, and input is float64". It is empty if no operand is known to be at fault.
std::string offence_text(const Evidence& evidence);

/// The label of a line from which an offender comes.
std::string origin_label(const Related& place, const Evidence& evidence);

/// Says which origins are not known, and gives the help that those which are known call for.
void word_offenders(Draft& draft, const Evidence& evidence);

}  // namespace torchblame::detail
