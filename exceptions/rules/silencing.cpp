#include "exceptions/rules/silencing.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "exceptions/report/finding.h"

namespace torchblame::detail {
namespace {

// Takes `word` and any blanks before it off the start of `text`, if it stands there.
bool take_word(std::string_view& text, std::string_view word) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  if (!text.starts_with(word)) return false;
  text.remove_prefix(word.size());
  return true;
}

std::vector<std::string> codes_in(std::string_view list) {
  constexpr std::string_view kGaps = ", \t";
  std::vector<std::string> words;
  for (auto first = list.find_first_not_of(kGaps); first != std::string_view::npos;) {
    const auto end = list.find_first_of(kGaps, first);
    words.emplace_back(list.substr(first, end - first));
    first = list.find_first_not_of(kGaps, end);
  }
  return words;
}

}  // namespace

std::vector<std::string> codes_silenced_by(std::string_view line) {
  for (auto at = line.find_first_of("#/"); at != std::string_view::npos;
       at = line.find_first_of("#/", at + 1)) {
    std::string_view rest = line.substr(at);
    if (!(take_word(rest, "#") || take_word(rest, "//")) || !take_word(rest, "torchblame:") ||
        !take_word(rest, "ignore"))
      continue;
    if (!take_word(rest, "[")) return finding_codes();
    return codes_in(rest.substr(0, rest.find(']')));
  }
  return {};
}

std::optional<std::string> first_unknown_code(const std::vector<std::string>& codes) {
  const std::vector<std::string> known = finding_codes();
  const auto unknown = std::ranges::find_if(
      codes, [&](const std::string& code) { return std::ranges::count(known, code) == 0; });
  return unknown == codes.end() ? std::nullopt : std::optional(*unknown);
}

std::string unknown_code_text(std::string_view code) {
  return fmt::format("'{}' is not the code of a finding; the codes are {}", code,
                     fmt::join(finding_codes(), ", "));
}

}  // namespace torchblame::detail
