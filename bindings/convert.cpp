#include "bindings/convert.h"

#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/python_function.h>
#include <torch/csrc/autograd/python_variable.h>

namespace torchblame::python {

bool is_tensor(py::handle object) {
  // Not `isinstance`, which could run the object's own code.
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(THPVariableClass)) != 0;
}

const at::Tensor& to_tensor(py::handle object) {
  if (!is_tensor(object)) {
    throw py::type_error(std::string("expected a tensor, got ") + Py_TYPE(object.ptr())->tp_name);
  }
  return THPVariable_Unpack(object.ptr());
}

py::object from_tensor(const at::Tensor& tensor) {
  PyObject* object = THPVariable_Wrap(tensor);
  if (object == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

std::vector<at::Tensor> tensors_in(py::handle objects) {
  std::vector<at::Tensor> tensors;
  if (objects.is_none()) return tensors;
  for (const py::handle object : objects) {
    if (is_tensor(object)) tensors.push_back(THPVariable_Unpack(object.ptr()));
  }
  return tensors;
}

detail::NodePtr to_node(py::handle object) {
  if (torch::autograd::THPCppFunction_Check(object.ptr())) {
    return reinterpret_cast<torch::autograd::THPCppFunction*>(object.ptr())->cdata;
  }
  if (py::isinstance(object, py::module_::import("torch._C").attr("_FunctionBase"))) {
    return detail::owned_node(reinterpret_cast<THPFunction*>(object.ptr())->cdata);
  }
  return {};
}

py::object from_node(const detail::NodePtr& node) {
  PyObject* object = torch::autograd::functionToPyObject(node);
  if (object == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

}  // namespace torchblame::python
