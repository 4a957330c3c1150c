#pragma once

// Speaks of an op as the program has called it, and not as torch's dispatcher does.

#include <string>
#include <vector>

#include "exceptions/report/facts.h"

namespace torchblame::detail {

/// "kl_div", or the op's name where the function is not known.
std::string function_text(const OpSite& site);

/// "kl_div", or "the gradient of kl_div".
std::string site_text(const OpSite& site);

/// True if the op's operands and its result are those of the function around it.
bool speaks_for_function(const OpSite& site);

/// What the caller would call an argument of the op: "divisor" for the `other` of `div`.
std::string argument_text(const std::string& argument, const OpSite& site, const OpFacts& facts);

/// One line for each operand, after one that names the op if the program has not called it.
std::vector<std::string> operand_lines(const OpFacts& facts, const OpSite& site);

}  // namespace torchblame::detail
