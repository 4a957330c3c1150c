#include "bindings/cpython/saved_tensors.h"

#include <string_view>

#include "bindings/cpython/convert.h"

namespace torchblame::python {
namespace {

void add_saved(py::handle saved, std::vector<at::Tensor>& tensors) {
  if (PyTuple_Check(saved.ptr())) {
    for (const py::handle each : saved) add_saved(each, tensors);
  } else if (const py::object data = py::getattr(saved, "data", py::none()); is_tensor(data)) {
    tensors.push_back(to_tensor(data));
  }
}

}  // namespace

std::vector<at::Tensor> saved_tensors_of(const detail::NodePtr& node) {
  const py::error_scope pending;
  std::vector<at::Tensor> tensors;
  const py::object object = from_node(node);
  const bool is_function =
      PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(function_base().ptr())) != 0;
  const auto* type =
      is_function ? reinterpret_cast<PyTypeObject*>(function_base().ptr()) : Py_TYPE(object.ptr());
  for (const PyGetSetDef* each = type->tp_getset; each != nullptr && each->name != nullptr;
       ++each) {
    if (!std::string_view(each->name).starts_with("_raw_saved_")) continue;
    const auto saved = py::reinterpret_steal<py::object>(each->get(object.ptr(), each->closure));
    PyErr_Clear();  // What backward has freed raises.
    if (saved) add_saved(saved, tensors);
  }
  if (!is_function) return tensors;
  // A Function may also keep tensors as attributes of its `ctx`.
  const auto attributes =
      py::reinterpret_steal<py::object>(PyObject_GenericGetDict(object.ptr(), nullptr));
  PyErr_Clear();
  if (attributes)
    std::ranges::move(tensors_in(attributes.attr("values")()), std::back_inserter(tensors));
  return tensors;
}

}  // namespace torchblame::python
