#pragma once

#include <string_view>
#include <vector>

#include "exceptions/report/rejected.h"

namespace torchblame::detail {

/// An offender, with its position among the operands of its call.
struct Accused {
  std::size_t operand;
  Offender offender;
};

/// The operands that a call has failed for, as far as their facts and torch's `error` show that.
/// Of two that disagree, it gives both.
std::vector<Accused> find_offenders(Family op, const FailedOp& failed, std::string_view error);

/// Accuses each operand of a property, for a caller that knows which one is at stake.
std::vector<Accused> accuse_all(const OpFacts& facts, Property property);

}  // namespace torchblame::detail
