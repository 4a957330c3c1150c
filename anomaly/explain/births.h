#pragma once

#include <string>

#include "anomaly/autograd/graph.h"
#include "anomaly/provenance/origin.h"

namespace torchblame::detail {

/// A report on where a value was born. Its message is only a phrase, such as "an overflow in exp".
/// With the `roots` of a backward pass, the graph can say more about a birth in it.
Report describe_birth(const Origin& origin, Edges roots = {});

/// Whether a smaller loss scale could have prevented the birth, as far as is known.
bool may_be_overflow(const Origin& origin);

/// A place without its source, which is shown on one line.
Place brief(Place place);

/// "parameter fc.weight", or `otherwise`.
std::string name_or(const WeakStorage& storage, std::string otherwise);

/// One line for each operand, with the names of parameters.
std::vector<std::string> operand_lines(const OpFacts& facts);

}  // namespace torchblame::detail
