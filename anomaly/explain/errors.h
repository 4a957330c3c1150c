#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "anomaly/observer/op_failure.h"
#include "anomaly/session/backward.h"

// Reports on other people's exceptions.

namespace torchblame::detail {

struct Raised {
  std::string type;
  std::string message;
  Stack stack;
  /// Tensors that a check in torch's Python code has rejected.
  std::vector<at::Tensor> rejected;
  /// What the failing op looked like, for when the observer has not seen it.
  std::optional<OpFailure> reconstructed;
};

Report explain_error(const Raised& raised);

Report explain_backward_error(const Raised& raised, const BackwardCall& call);

}  // namespace torchblame::detail
