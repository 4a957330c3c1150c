#pragma once

#include <optional>

#include "exceptions/report/evidence.h"
#include "exceptions/report/op_family.h"

namespace torchblame::detail {

/// The birth of a non-finite value, as far as its cause depends on it.
struct BirthClues {
  const OpSite& site;
  bool only_overflows;  ///< The op has no other way to make an Inf from finite operands.
  const OpFacts& facts;
  NonFinite kind;
  bool from_mask = false;  ///< An operand held a deliberate Inf.
  bool in_optimizer = false;
  bool divides_class_loss = false;  ///< The numerator is the result of a loss over labels.
};

/// The cause that the op and its real operands prove, if any. No help is better than wrong help.
std::optional<Cause> find_cause(const BirthClues& birth);

bool is_overflow(Cause cause);
/// True if the op has failed because an operand was exactly zero.
bool is_at_zero(Cause cause);

}  // namespace torchblame::detail
