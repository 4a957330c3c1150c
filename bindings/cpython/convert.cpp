#include "bindings/cpython/convert.h"

#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/python_function.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <span>

namespace torchblame::python {

namespace {

constexpr std::size_t kMaxVisits = 512;
constexpr int kMaxItems = 64;
constexpr std::size_t kShortList = 16;

bool is_plain_value(PyObject* object) {
  return PyLong_Check(object) || PyUnicode_Check(object) || PyFloat_CheckExact(object) ||
         object == Py_None;
}

bool is_list_or_tuple(py::handle object) {
  return PyList_Check(object.ptr()) || PyTuple_Check(object.ptr());
}

}  // namespace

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

std::vector<at::Tensor> tensors_within(py::handle batch) {
  std::vector<at::Tensor> tensors;
  std::vector<py::object> pending{py::reinterpret_borrow<py::object>(batch)};
  std::size_t budget = kMaxVisits;
  const auto visit = [&](PyObject* item) {
    if (budget == 0) return;
    --budget;
    if (!is_plain_value(item)) pending.push_back(py::reinterpret_borrow<py::object>(item));
  };
  // NOLINTNEXTLINE(modernize-loop-convert): the loop adds to `pending`
  for (std::size_t next = 0; next < pending.size(); ++next) {
    py::object value = pending[next];
    const bool is_container = PyDict_Check(value.ptr()) || is_list_or_tuple(value);
    if (!is_container && is_tensor(value)) {
      tensors.push_back(THPVariable_Unpack(value.ptr()));
      continue;
    }
    if (budget == 0) continue;
    if (PyDict_Check(value.ptr())) {
      PyObject* item = nullptr;
      Py_ssize_t position = 0;
      for (int count = 0;
           count < kMaxItems && PyDict_Next(value.ptr(), &position, nullptr, &item) != 0; ++count)
        visit(item);
      continue;
    }
    if (!is_list_or_tuple(value)) value = ask_python("values_of", value);
    if (!is_list_or_tuple(value)) continue;
    const std::span items(PySequence_Fast_ITEMS(value.ptr()),
                          static_cast<std::size_t>(PySequence_Fast_GET_SIZE(value.ptr())));
    // A long list that begins and ends with a number or a string is taken to hold nothing else.
    if (items.size() > kShortList && is_plain_value(items.front()) && is_plain_value(items.back()))
      continue;
    std::ranges::for_each(items.first(std::min<std::size_t>(items.size(), kMaxItems)), visit);
  }
  return tensors;
}

std::vector<detail::StateTensor> state_in(py::handle groups) {
  std::vector<detail::StateTensor> state;
  int role = 0;
  for (const py::handle group : groups) {
    for (at::Tensor& tensor : tensors_in(group))
      state.push_back({std::move(tensor), static_cast<detail::TensorRole>(role)});
    ++role;
  }
  return state;
}

py::handle function_base() {
  static py::handle type;  // No initialiser waits here, as the import may give up the GIL.
  if (!type) type = py::object(py::module_::import("torch._C").attr("_FunctionBase")).release();
  return type;
}

detail::NodePtr to_node(py::handle object) {
  if (torch::autograd::THPCppFunction_Check(object.ptr())) {
    return reinterpret_cast<torch::autograd::THPCppFunction*>(object.ptr())->cdata;
  }
  if (PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(function_base().ptr())) !=
      0) {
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
