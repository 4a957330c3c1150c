#include "bindings/cpython/metadata.h"

#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/python_anomaly_mode.h>
#include <torch/csrc/autograd/python_cpp_function.h>

#include <utility>

#include "anomaly/record/node_trace.h"
#include "bindings/cpython/convert.h"

namespace torchblame::python {
namespace {

using torch::autograd::AnomalyMetadata;
using torch::autograd::PyAnomalyMetadata;

// A raw pointer up to torch 2.14; from 2.15 a pointer and its interpreter.
static_assert(sizeof(PyAnomalyMetadata) > sizeof(AnomalyMetadata) &&
                  sizeof(PyAnomalyMetadata) <= sizeof(AnomalyMetadata) + sizeof(detail::NodeSlots),
              "this torch is too new for torchblame: PyAnomalyMetadata has changed");

void* interpreter = nullptr;
PyObject* stand_in = nullptr;

// The closure is the definition that this stands in front of.
PyObject* get_metadata(PyObject* node, void* closure) {
  try {
    const detail::NodePtr native = to_node(node);
    if (auto* metadata = native ? detail::NodeTrace::of(*native) : nullptr)
      own_dict(metadata->slots);
  } catch (py::error_already_set& error) {
    error.restore();
    return nullptr;
  }
  const auto* original = static_cast<const PyGetSetDef*>(closure);
  return original->get(node, original->closure);
}

PyGetSetDescrObject* metadata_descriptor(py::handle type) {
  PyObject* attributes = reinterpret_cast<PyTypeObject*>(type.ptr())->tp_dict;
  PyObject* found = attributes == nullptr ? nullptr : PyDict_GetItemString(attributes, "metadata");
  return found != nullptr && Py_IS_TYPE(found, &PyGetSetDescr_Type)
             ? reinterpret_cast<PyGetSetDescrObject*>(found)
             : nullptr;
}

[[gnu::noinline, gnu::cold]] void release_dict(PyObject* dict) {
  if (const Gil gil; gil) Py_DECREF(dict);
}

void intercept(PyGetSetDescrObject& descriptor) {
  // Ours lives as long as the type, so for ever.
  auto* ours = new PyGetSetDef(*descriptor.d_getset);
  ours->get = get_metadata;
  ours->closure = std::exchange(descriptor.d_getset, ours);
}

}  // namespace

void verify_metadata_layout() {
  interpreter = getPyInterpreter();
  stand_in = py::dict().release().ptr();
  detail::NodeTrace ours;
  const char* base = reinterpret_cast<const char*>(static_cast<AnomalyMetadata*>(&ours));
  auto* as_torch_sees_it =
      reinterpret_cast<PyAnomalyMetadata*>(static_cast<AnomalyMetadata*>(&ours));
  if (reinterpret_cast<const char*>(&ours.slots) != base + sizeof(AnomalyMetadata) ||
      as_torch_sees_it->dict() != ours.slots[0]) {
    throw py::import_error("this torch is too new for torchblame: PyAnomalyMetadata has changed");
  }
}

void make_metadata_on_demand() {
  static bool is_done = false;
  if (std::exchange(is_done, true)) return;
  // Each kind of node has a type of its own. These two calls make torch's default one.
  torch::autograd::THPCppFunction_Check(Py_None);
  from_node({});
  const py::handle object(reinterpret_cast<PyObject*>(&PyBaseObject_Type));
  for (const py::handle type : object.attr("__subclasses__")()) {
    PyGetSetDescrObject* descriptor = metadata_descriptor(type);
    if (descriptor != nullptr &&
        (descriptor->d_getset->get == torch::autograd::THPCppFunction_metadata ||
         type.is(function_base()))) {
      intercept(*descriptor);
    }
  }
}

void attach_dict(detail::NodeSlots& slots) {
  slots = {stand_in, interpreter};
}

void detach_dict(detail::NodeSlots& slots) {
  if (slots[0] != stand_in && slots[0] != nullptr) [[unlikely]]
    release_dict(static_cast<PyObject*>(slots[0]));
}

py::handle own_dict(detail::NodeSlots& slots) {
  if (slots[0] == stand_in) {
    py::dict fresh;  // Making it can run the collector, and so let another thread be quicker.
    if (slots[0] == stand_in) slots[0] = fresh.release().ptr();
  }
  return static_cast<PyObject*>(slots[0]);
}

}  // namespace torchblame::python
