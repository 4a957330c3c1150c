#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace torchblame::detail {

/// `text` as one line that is safe on a terminal: tabs become spaces, and control characters,
/// direction overrides and broken UTF-8 become visible escapes.
std::string printable(std::string_view text);

/// Terminal cells that printable text takes.
std::size_t display_width(std::string_view text);

/// Four significant digits; "NaN", "+inf" and "-inf".
std::string number_text(double value);

/// "1.5 GiB", in the units of torch's own messages.
std::string size_text(std::int64_t bytes);

/// "[8, 512]".
std::string list_text(std::span<const std::int64_t> values);

/// "1 row", "2 rows".
std::string counted(std::int64_t count, std::string_view noun);

/// A module's name, which needs a noun if it begins with a number: "module 2".
std::string module_text(std::string_view name);

/// "torch/nn/init.py" for a file of an installed package.
std::optional<std::string_view> path_in_package(std::string_view path);

inline bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

inline bool is_one_of(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

inline bool contains_any(std::string_view text, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts, [&](std::string_view part) { return contains(text, part); });
}

}  // namespace torchblame::detail
