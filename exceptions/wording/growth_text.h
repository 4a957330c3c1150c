#pragma once

#include "exceptions/wording/draft.h"

namespace torchblame::detail {

/// Says that the run is diverging, if its weights show that. The help for the blamed line then
/// goes.
void word_growth(Draft& draft, const Evidence& evidence);

void word_spike(Draft& draft, const Evidence& evidence);

/// This is for a finding, whose loss is still finite.
void word_explosion(Draft& draft, const Evidence& evidence);

}  // namespace torchblame::detail
