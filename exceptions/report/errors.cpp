#include "torchblame/errors.h"

#include <utility>

namespace torchblame {

Error::Error(Report report)
    : std::runtime_error(to_string(report)),
      report_(std::make_shared<const Report>(std::move(report))) {}

}  // namespace torchblame
