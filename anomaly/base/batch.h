#pragma once

#include <string>
#include <vector>

namespace torchblame::detail {

/// The samples that a loader put into one batch.
struct Batch {
  std::vector<std::string> indices;
};

}  // namespace torchblame::detail
