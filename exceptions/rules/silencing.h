#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace torchblame::detail {

/// The codes of a comment such as `# torchblame: ignore[broadcast, flat-op]` in a line of source.
/// A comment without brackets stands for all codes, and a line without one gives none.
std::vector<std::string> codes_silenced_by(std::string_view line);

/// The first of these that is not the code of a finding.
std::optional<std::string> first_unknown_code(const std::vector<std::string>& codes);

/// Says that `code` is unknown, and lists those that are known.
std::string unknown_code_text(std::string_view code);

}  // namespace torchblame::detail
