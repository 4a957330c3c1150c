#pragma once

#include "bindings/cpython/interpreter.h"

// Programs may have imported a built-in function by name, and the compiler knows each by its
// identity. So to see its calls, the object stays and its C function changes.

namespace torchblame::python {

/// The new definition lives for ever. It is not made if the function takes other arguments than
/// ours.
template <class Function>
void wrap_definition(PyMethodDef*& definition, int flags, Function ours, Function& theirs) {
  if (theirs != nullptr || (definition->ml_flags & ~METH_STATIC) != flags) return;
  auto* own = new PyMethodDef(*definition);
  using Any = void (*)();
  theirs = reinterpret_cast<Function>(reinterpret_cast<Any>(own->ml_meth));
  own->ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<Any>(ours));
  definition = own;
}

template <class Function>
void wrap_builtin(const char* module, const char* name, int flags, Function ours,
                  Function& theirs) {
  const py::object builtin = py::getattr(py::module_::import(module), name, py::none());
  if (PyCFunction_Check(builtin.ptr()))
    wrap_definition(reinterpret_cast<PyCFunctionObject*>(builtin.ptr())->m_ml, flags, ours, theirs);
}

/// `owner` is a class of `torch._C`.
template <class Descriptor>
Descriptor* descriptor_of(const char* owner, const char* name, PyTypeObject& type) {
  const py::object base = py::module_::import("torch._C").attr(owner);
  PyObject* found =
      PyDict_GetItemString(reinterpret_cast<PyTypeObject*>(base.ptr())->tp_dict, name);
  return found != nullptr && Py_IS_TYPE(found, &type) ? reinterpret_cast<Descriptor*>(found)
                                                      : nullptr;
}

template <class Function>
void wrap_method(const char* owner, const char* name, int flags, Function ours, Function& theirs) {
  if (auto* descriptor = descriptor_of<PyMethodDescrObject>(owner, name, PyMethodDescr_Type))
    wrap_definition(descriptor->d_method, flags, ours, theirs);
}

}  // namespace torchblame::python
