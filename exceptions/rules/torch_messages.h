#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "exceptions/report/hang.h"
#include "exceptions/report/rejected.h"

// What torch's exceptions say only in their text. Its wording changes, so state is preferred to it.

namespace torchblame::detail {

bool mentions_non_finite(std::string_view message);

/// True if an op refused the values of an operand, rather than its shape or its dtype.
bool is_about_values(std::string_view message);
bool is_about_broadcasting(std::string_view message);
bool is_about_devices(std::string_view message);
bool is_about_dtypes(std::string_view message);

/// How a wait for other ranks has ended, if that is what the message tells of.
WaitEnd wait_end_in(std::string_view message);

/// True if backward met a node whose saved tensors had been freed.
bool tells_of_freed_graph(std::string_view message);

bool is_about_ranks(std::string_view message);
bool is_about_shapes(std::string_view message);
bool is_about_inference(std::string_view message);
/// True if `grad` has found that its output does not depend on an input.
bool tells_of_unused_input(std::string_view message);

/// True if the message has this word, in any case.
bool mentions(std::string_view message, std::string_view word);
/// True if it has one of the many spellings of a dtype such as "float64".
bool mentions_dtype(std::string_view message, std::string_view dtype);
bool mentions_shape(std::string_view message, std::span<const std::int64_t> shape);

std::optional<Refusal> refusal_in(std::string_view message);

/// The versions of a saved tensor that was overwritten. The node keeps the one it expected private.
struct Versions {
  std::uint32_t found;
  std::uint32_t expected;
};
std::optional<Versions> versions_in(std::string_view message);

}  // namespace torchblame::detail
