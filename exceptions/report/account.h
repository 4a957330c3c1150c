#pragma once

#include <string>

#include "exceptions/report/process_record.h"

namespace torchblame::detail {

/// What a process has to say about a hang, as the JSON that `_hangs/account.py` reads. The record
/// must have its `job`, and may be the copy of one that was being written.
std::string account_of(const ProcessRecord& record, double now);

}  // namespace torchblame::detail
