#pragma once

#include <string>

#include "exceptions/wording/draft.h"

namespace torchblame::detail {

void word_out_of_memory(Draft& draft, const Diagnosis& diagnosis);

/// The label of the line whose allocation has failed.
std::string request_label(const Shortage& shortage);

}  // namespace torchblame::detail
