#pragma once

#include <string>

#include "exceptions/report/evidence.h"

namespace torchblame::detail {

struct CauseText {
  std::string phrase;  ///< The phrase completes "the loss is NaN, from ...".
  std::string help;
};

/// The help never advises an edit inside a function of torch's, or to a library's line.
CauseText cause_text(Cause cause, const Birth& birth);

}  // namespace torchblame::detail
