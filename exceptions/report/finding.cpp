#include "exceptions/report/finding.h"

#include <algorithm>

namespace torchblame::detail {

std::vector<std::string> finding_codes() {
  std::vector<std::string> codes = enum_names<FindingCode>();
  for (std::string& code : codes) std::ranges::replace(code, '_', '-');
  return codes;
}

std::string code_text(FindingCode code) {
  return finding_codes().at(static_cast<std::size_t>(code));
}

}  // namespace torchblame::detail
