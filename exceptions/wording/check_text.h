#pragma once

#include <string>

#include "exceptions/wording/draft.h"

namespace torchblame::detail {

/// These word the reports of the kinds `check` and `device_fault`.
void word_check(Draft& draft, const Diagnosis& diagnosis);
void word_device_fault(Draft& draft, const Diagnosis& diagnosis);

/// A check that has failed on a device in one line, for a process that is aborting.
std::string check_headline(const Evidence& evidence);

}  // namespace torchblame::detail
