#pragma once

#include <string_view>

// The text of the files that are compiled at run time. The build embeds them.

namespace torchblame::detail {

extern const std::string_view kElementwiseSource;  ///< kernel_abi.h, then elementwise.cuh.
extern const std::string_view kKernelsSource;
extern const std::string_view kPredicatePrelude;

/// The function that the program of a predicate defines.
inline constexpr const char* kPredicateSymbol = "torchblame_predicate";

}  // namespace torchblame::detail
