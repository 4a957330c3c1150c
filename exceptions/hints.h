#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "exceptions/facts.h"
#include "exceptions/op_family.h"

namespace torchblame::detail {

/// The birth of a non-finite value, as far as help depends on it.
struct Birth {
  std::string_view op;  ///< Without namespace and decoration: "div" for aten::_foreach_div_.
  Family family;
  Family node_family;  ///< In backward, the running node differentiates an op of this family.
  bool only_overflows;
  const OpFacts& facts;
  NonFinite kind;
  bool from_mask = false;  ///< An operand held a deliberate Inf.
  bool in_optimizer = false;
};

struct Cause {
  std::string phrase;  ///< Completes "the loss is NaN, from ...".
  std::string help;
  bool is_overflow = false;
};

/// The cause that the op and its real operands prove, if any. No help is better than wrong help.
std::optional<Cause> find_cause(const Birth& birth);

/// For a gradient that went bad in a branch that `where` or a mask left out.
std::string unselected_branch_help();

/// For a value that was born in compiled code.
std::string replay_help();

}  // namespace torchblame::detail
