#pragma once

#include <string>

#include "exceptions/wording/draft.h"

namespace torchblame::detail {

/// "div", or "div in SqrtBackward0".
std::string site_text(const OpSite& site);

/// "an overflow in exp". It completes "the loss is NaN, from ...".
std::string birth_phrase(const Birth& birth);

/// Words all that is known of the blamed birth, except the message.
void word_birth(Draft& draft, const Diagnosis& diagnosis);

}  // namespace torchblame::detail
