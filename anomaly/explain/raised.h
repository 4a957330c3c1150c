#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "anomaly/observer/op_failure.h"

namespace torchblame::detail {

/// An exception that torch or the program has raised.
struct Raised {
  std::string type;
  std::string message;
  Stack stack;
  /// Tensors that a check in torch's Python code has rejected.
  std::vector<at::Tensor> rejected;
  /// What the failing op looked like, for when the observer has not seen it.
  std::optional<OpFailure> reconstructed;
};

}  // namespace torchblame::detail
