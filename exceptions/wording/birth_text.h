#pragma once

#include <string>

#include "exceptions/wording/draft.h"

namespace torchblame::detail {

std::string underflow_label(const Underflow& underflow);

/// "an overflow in exp". It completes "the loss is NaN, from ...".
std::string birth_phrase(const Birth& birth);

/// Words all that is known of the blamed birth, except the message.
void word_birth(Draft& draft, const Diagnosis& diagnosis);

}  // namespace torchblame::detail
