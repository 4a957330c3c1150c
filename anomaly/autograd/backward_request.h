#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "anomaly/base/torch_compat.h"

namespace torchblame::detail {

/// The arguments of one call of `backward` or `grad`.
struct BackwardRequest {
  std::vector<Edge> roots;
  std::vector<Edge> wanted;  ///< These are its `inputs`. It wants every leaf if there are none.
  /// These are the tensors behind `roots`, and any that have no graph. C++ callers do not give
  /// them.
  std::vector<at::Tensor> outputs;
  std::vector<at::Tensor> inputs;  ///< These are the tensors behind `wanted`, likewise.
  bool keep_graph = false;
  bool accumulates = true;  ///< It is true for `backward`, and false for `grad`.
};

}  // namespace torchblame::detail
