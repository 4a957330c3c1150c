#pragma once

#include <string>

#include "exceptions/evidence.h"

namespace torchblame::detail {

struct CauseText {
  std::string phrase;  ///< It completes "the loss is NaN, from ...".
  std::string help;
};

CauseText cause_text(Cause cause, const Birth& birth);

}  // namespace torchblame::detail
