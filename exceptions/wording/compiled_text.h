#pragma once

#include "exceptions/report/evidence.h"
#include "exceptions/wording/draft.h"

namespace torchblame::detail {

/// Says why a value that was born in compiled code has no line inside it, and what to do then.
void word_compiled(Draft& draft, const Birth& birth);

}  // namespace torchblame::detail
