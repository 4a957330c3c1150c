#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "exceptions/report/facts.h"

namespace torchblame::detail {

/// "NaN", "+inf", "NaN and -inf".
std::string kinds_text(Kinds kinds);

/// "float16[8, 512] cpu, all finite, -9.1 .. 13.4".
std::string tensor_text(const TensorFacts& tensor);

/// "12 of 4096 values became +inf, all in row 5", for `verb` "became".
std::string damage_text(const TensorFacts& tensor, Kinds kinds, std::string_view verb);

/// "fc.weight", or "exp_avg of fc.weight".
std::string path_text(const Name& name);

/// "parameter fc.weight", or `otherwise`.
std::string name_or(const std::optional<Name>& name, std::string otherwise);

/// "parameter fc.weight, transposed", or nothing for a tensor that has no name.
std::string name_text(const TensorFacts& tensor);

}  // namespace torchblame::detail
