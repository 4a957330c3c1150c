#include "exceptions/report/text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <cmath>
#include <iterator>

namespace torchblame::detail {

std::string printable(std::string_view text) {
  std::string result;
  // fmt's debug format escapes all that is unprintable, and also three characters that are fine.
  while (!text.empty()) {
    const std::size_t end = std::min(text.find_first_of("\t\"\\"), text.size());
    const std::string quoted = fmt::format("{:?}", text.substr(0, end));
    result.append(quoted, 1, quoted.size() - 2);
    if (end == text.size()) break;
    result += text[end] == '\t' ? std::string(4, ' ') : std::string(1, text[end]);
    text.remove_prefix(end + 1);
  }
  return result;
}

std::size_t display_width(std::string_view text) {
  // fmt pads by display width, and no character is wider than its bytes.
  const std::size_t padding = fmt::formatted_size("{:{}}", text, text.size()) - text.size();
  return text.size() - padding;
}

std::string number_text(double value) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value > 0 ? "+inf" : "-inf";
  if (std::abs(value) < 1e7 && (std::abs(value) >= 1e4 || value == std::trunc(value))) {
    return fmt::format("{}", std::llround(value));
  }
  return fmt::format("{:.4g}", value);
}

std::string size_text(std::int64_t bytes) {
  static constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  if (bytes < 1000) return counted(bytes, "byte");
  auto size = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; size >= 999.5; ++unit) size /= 1024;
  return fmt::format("{:.3g} {}", size, kUnits.at(unit));
}

std::string list_text(std::span<const std::int64_t> values) {
  return fmt::format("[{}]", fmt::join(values, ", "));
}

std::string counted(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::optional<std::string_view> path_in_package(std::string_view path) {
  constexpr std::string_view kPackages = "-packages/";
  const auto at = path.rfind(kPackages);
  if (at == std::string_view::npos) return std::nullopt;
  return path.substr(at + kPackages.size());
}

std::string module_text(std::string_view name) {
  return fmt::format("{}{}", name.find_first_of("0123456789") == 0 ? "module " : "", name);
}

}  // namespace torchblame::detail
