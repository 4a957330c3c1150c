#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

// What torch's exceptions say only in their text. Its wording changes, so state is preferred to it.

namespace torchblame::detail {

bool mentions_non_finite(std::string_view message);

/// True if an op refused the values of an operand, rather than its shape or its dtype.
bool is_about_values(std::string_view message);
bool is_about_broadcasting(std::string_view message);
bool is_about_devices(std::string_view message);
bool is_about_dtypes(std::string_view message);

/// True if a collective failed because another rank has gone.
bool tells_of_stopped_peer(std::string_view message);

/// True if backward met a node whose saved tensors had been freed.
bool tells_of_freed_graph(std::string_view message);

/// The versions of a saved tensor that was overwritten. The node keeps the one it expected private.
struct Versions {
  std::uint32_t found;
  std::uint32_t expected;
};
std::optional<Versions> versions_in(std::string_view message);

}  // namespace torchblame::detail
