#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "anomaly/base/torch_compat.h"

namespace torchblame::python {

/// The tensors that a node holds for backward. None is unpacked, so no hook of the program's runs.
/// torch shows them only to Python, so this needs the GIL.
std::vector<at::Tensor> saved_tensors_of(const detail::NodePtr& node);

}  // namespace torchblame::python
