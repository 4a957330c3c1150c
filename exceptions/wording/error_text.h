#pragma once

#include <string>

#include "exceptions/wording/draft.h"

namespace torchblame::detail {

/// These word the reports of the kinds `exception` and `backward_error`.
void word_exception(Draft& draft, const Diagnosis& diagnosis);
void word_backward_error(Draft& draft, const Diagnosis& diagnosis);

/// "indices[0, 2] is 12, but the embedding has 12 rows (valid: 0 .. 11)".
std::string bad_index_text(const BadIndex& index);

/// Lists the modules that were being called, and what the innermost was given.
void word_module_calls(Draft& draft, const Diagnosis& diagnosis);

}  // namespace torchblame::detail
