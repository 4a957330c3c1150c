#pragma once

#include <optional>

#include "exceptions/report/diagnosis.h"

// Checks that a device has found to fail, and that the program has not been told of.

namespace torchblame::detail {

struct FailedCheck {
  Diagnosis diagnosis;
  bool only_warns = false;
};

void queue_failed_check(FailedCheck failure);

/// The oldest, once. Takes no lock if there is none.
std::optional<FailedCheck> take_failed_check();

}  // namespace torchblame::detail
