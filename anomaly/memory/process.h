#pragma once

#include <cstdint>

namespace torchblame::detail {

/// Both are in bytes, and are 0 if the system does not tell them.
struct ProcessSize {
  std::int64_t mapped = 0;
  std::int64_t resident = 0;
};

ProcessSize process_size();

}  // namespace torchblame::detail
