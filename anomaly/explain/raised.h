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
  /// Tensors that a check in Python code may have rejected.
  std::vector<at::Tensor> rejected;
  /// What the failing op looked like, for when the observer has not seen it.
  std::optional<OpFailure> reconstructed;
  /// The frontend has seen for itself that the operands of that call disagree in this.
  std::optional<Property> disagreement;
  /// The tensors that the failing expression names.
  std::vector<std::pair<std::string, SeenTensor>> variables;
};

}  // namespace torchblame::detail
