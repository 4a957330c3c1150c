#pragma once

#include <pybind11/pybind11.h>

#include "bindings/viewer/strings.h"

namespace torchblame::python {

/// Takes the GIL from any thread, unless the interpreter is shutting down: a daemon thread that
/// asked for it then would be killed in the middle of torch's code.
class Gil {
 public:
  Gil();
  ~Gil();
  Gil(const Gil&) = delete;
  Gil& operator=(const Gil&) = delete;
  explicit operator bool() const { return held_; }

 private:
  bool held_;
  PyGILState_STATE state_ = PyGILState_LOCKED;
};

bool is_shut_down();

/// From now on `Gil` is refused. Returns once no thread is waiting for it.
void shut_down();

/// Runs `work` without the GIL. Unlike a destructor, this lets a daemon thread be unwound.
template <class Work>
void without_gil(const Work& work) {
  PyThreadState* thread = PyEval_SaveThread();
  std::exception_ptr error;
  try {
    work();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  PyEval_RestoreThread(thread);
  if (error) std::rethrow_exception(error);
}

/// The module `torchblame._runtime.answers`: the Python that C++ calls.
py::handle answers();
void set_answers(py::handle module);

/// A signal handler can run inside an answer. What it raises is raised again when Python next runs.
void pass_on_if_interruption(const py::error_already_set& error);

/// Calls one of the answers where a failure must not reach the program. Returns None if it fails.
template <class... Args>
py::object ask_python(const char* function, Args&&... args) {
  const py::error_scope pending;
  try {
    return answers().attr(function)(std::forward<Args>(args)...);
  } catch (const py::error_already_set& error) {
    pass_on_if_interruption(error);
    return py::none();
  }
}

}  // namespace torchblame::python
