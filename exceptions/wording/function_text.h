#pragma once

#include <string>

#include "exceptions/report/evidence.h"

namespace torchblame::detail {

/// What can be said of a cause. A remedy that is empty does not exist.
struct Advice {
  std::string phrase;
  std::string why;
  std::string to_op;  ///< This remedy changes the op, so the program must have called that itself.
  std::string to_call;  ///< This one changes the blamed line.
  std::string to_data;  ///< This one works from anywhere.
};

/// The advice for a cause that belongs to one function of torch's.
Advice function_advice(Cause cause, const Birth& birth);

}  // namespace torchblame::detail
