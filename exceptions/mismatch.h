#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "exceptions/facts.h"

namespace torchblame::detail {

/// Points out the pair of operands that an op could not combine, if their facts show one.
/// `op` is a bare name such as "addmm", and `error` is what torch said.
std::optional<std::string> find_mismatch(std::string_view op, const OpFacts& facts,
                                         std::string_view error);

}  // namespace torchblame::detail
