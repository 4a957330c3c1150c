#pragma once

#include <cstdint>
#include <string>
#include <string_view>

// An error of ours must not reach the program, and so would hide from our tests unless counted.

namespace torchblame::detail {

/// Counts an error that has been swallowed. It is also appended, as one line, to the file that
/// `TORCHBLAME_OWN_ERRORS` names, where a test sees those of all its processes.
[[gnu::cold]] void count_own_error(std::string_view where, std::string_view what) noexcept;

/// Counts an error that may cost a report, and tells the user of the first such one.
[[gnu::cold]] void announce_own_error(std::string_view where, std::string_view what) noexcept;

std::int64_t own_error_count();

/// Where the first one was met, and what it was.
std::string first_own_error();

}  // namespace torchblame::detail
