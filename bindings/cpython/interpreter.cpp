#include "bindings/cpython/interpreter.h"

#include <atomic>
#include <thread>

#include "anomaly/base/shared_state.h"

namespace torchblame::python {
namespace {

std::atomic<bool> refusing{false};
std::atomic<int> waiting{0};
PyObject* answers_module = nullptr;

[[maybe_unused]] const bool forgets_waiting_threads = detail::on_fork([] { waiting = 0; });

}  // namespace

Gil::Gil() {
  ++waiting;
  held_ = !refusing;
  if (held_) state_ = PyGILState_Ensure();
  --waiting;
}

Gil::~Gil() {
  if (held_) PyGILState_Release(state_);
}

bool is_shut_down() {
  return refusing.load(std::memory_order_relaxed);
}

void shut_down() {
  refusing = true;
  without_gil([] {
    while (waiting > 0) std::this_thread::yield();
  });
}

void forget_shutdown() {
  refusing = false;
}

py::handle answers() {
  return answers_module;
}

void set_answers(py::handle module) {
  answers_module = module.inc_ref().ptr();
}

void swallow(const char* where, const py::error_already_set& error) {
  const auto answer = py::reinterpret_steal<py::object>(
      PyObject_CallMethod(answers_module, "is_interruption", "OO", error.value().ptr(),
                          error.trace() ? error.trace().ptr() : Py_None));
  PyErr_Clear();
  if (answer ? answer.ptr() != Py_True : error.matches(PyExc_Exception))
    return detail::count_own_error(where, error.what());
  const auto raise = [](void* owned) {
    const auto value = py::reinterpret_steal<py::object>(static_cast<PyObject*>(owned));
    PyErr_SetObject(py::type::handle_of(value).ptr(), value.ptr());
    return -1;
  };
  Py_AddPendingCall(raise, error.value().inc_ref().ptr());
}

}  // namespace torchblame::python
