#pragma once

#include <optional>
#include <string_view>

#include "exceptions/report/evidence.h"
#include "exceptions/report/op_family.h"

namespace torchblame::detail {

/// Points out the pair of operands that an op could not combine, if their facts show one.
/// `error` is what torch said.
std::optional<Mismatch> find_mismatch(Family op, const OpFacts& facts, std::string_view error);

}  // namespace torchblame::detail
