#include "bindings/cpython/code_references.h"

#include <Python.h>

#include <atomic>
#include <utility>
#include <vector>

#include "anomaly/base/shared_state.h"

namespace torchblame::python {
namespace {

struct PromisedReferences : std::vector<PyObject*> {};

std::atomic<bool> any_promised{false};
destructor free_code = nullptr;

PyObject* code_of(const detail::KeptFrame& frame) {
  return const_cast<PyObject*>(static_cast<const PyObject*>(frame.raw.code));
}

void free_unless_promised(PyObject* code) {
  take_promised_references();
  if (Py_REFCNT(code) == 0) free_code(code);
}

}  // namespace

void keep_code(std::span<const detail::KeptFrame> frames) {
  const detail::Locked<PromisedReferences> promised;
  for (const detail::KeptFrame& frame : frames) promised->push_back(code_of(frame));
  any_promised = true;
}

void release_code(std::span<const detail::KeptFrame> frames) {
  take_promised_references();
  for (const detail::KeptFrame& frame : frames) Py_XDECREF(code_of(frame));
}

void take_promised_references() {
  if (!any_promised) return;
  const detail::Locked<PromisedReferences> promised;
  for (PyObject* code : *promised) Py_INCREF(code);
  promised->clear();
  any_promised = false;
}

void guard_dying_code() {
  if (free_code == nullptr) free_code = std::exchange(PyCode_Type.tp_dealloc, free_unless_promised);
}

}  // namespace torchblame::python
