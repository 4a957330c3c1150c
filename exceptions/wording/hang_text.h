#pragma once

#include <string>

#include "exceptions/wording/draft.h"

namespace torchblame::detail {

void word_hang(Draft& draft, const Diagnosis& diagnosis);

std::string hang_label(const Related& place, const HangFacts& facts);

}  // namespace torchblame::detail
