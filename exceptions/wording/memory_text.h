#pragma once

#include <string>

#include "exceptions/wording/draft.h"

namespace torchblame::detail {

/// Ends the message with the cause, and adds the label, the table and the help.
void word_holders(Draft& draft, const MemoryFacts& facts);

void word_out_of_memory(Draft& draft, const Diagnosis& diagnosis);

/// The label of the line whose allocation has failed.
std::string request_label(const Shortage& shortage);

}  // namespace torchblame::detail
