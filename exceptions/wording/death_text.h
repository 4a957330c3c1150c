#pragma once

#include <string>

#include "exceptions/wording/draft.h"

namespace torchblame::detail {

void word_death(Draft& draft, const Diagnosis& diagnosis);

std::string death_label(const Related& place, const DeathFacts& facts);

}  // namespace torchblame::detail
