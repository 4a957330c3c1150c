#pragma once

#include "exceptions/wording/draft.h"

namespace torchblame::detail {

/// Says that the run is diverging, if its weights show that. The help for the blamed line then
/// goes.
void word_growth(Draft& draft, const Evidence& evidence);

}  // namespace torchblame::detail
