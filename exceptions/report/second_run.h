#pragma once

#include <cstdint>

namespace torchblame::detail {

/// What has come of running a compiled graph again, op by op, unless that simply found the line.
enum class SecondRunEnd : std::uint8_t {
  Wide,          ///< The line was found with the graph's 16-bit values in float32.
  BadOnlyWide,   ///< The graph is finite as written, and fails with its 16-bit values in float32.
  OtherNumbers,  ///< The line was found, perhaps with other random numbers.
  Finite,
  FiniteWithOtherNumbers,  ///< Nothing shows that it has drawn the same random numbers.
  Differed,
  OutOfMemory,
  Failed,
  // The rest say why the graph was not run again.
  Freed,
  Overwrites,
  Communicates,
  CallsOtherCode,
  HasUnusualInput,
  Draws,
  TooOften,
};

}  // namespace torchblame::detail
