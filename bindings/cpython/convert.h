#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "anomaly/base/frontend.h"
#include "anomaly/base/torch_compat.h"
#include "bindings/cpython/interpreter.h"

// Tensors and nodes across the language boundary, by calls that do not depend on pybind11's ABI.

namespace torchblame::python {

bool is_tensor(py::handle object);

/// Throws a TypeError for anything else.
const at::Tensor& to_tensor(py::handle object);

py::object from_tensor(const at::Tensor& tensor);

/// The tensors in an iterable, or none for None. Other items are skipped.
std::vector<at::Tensor> tensors_in(py::handle objects);

/// The tensors in a batch, within its first 512 values and in an order that pickling keeps.
std::vector<at::Tensor> tensors_within(py::handle batch);

/// From three lists: parameters, buffers and optimizer state.
std::vector<detail::StateTensor> state_in(py::handle groups);

/// The base class of the nodes of Python Functions.
py::handle function_base();

/// Null if `object` is no autograd node, or its node is gone.
detail::NodePtr to_node(py::handle object);
py::object from_node(const detail::NodePtr& node);

}  // namespace torchblame::python
