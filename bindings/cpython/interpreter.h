#pragma once

#include <pybind11/pybind11.h>

#include "anomaly/base/own_errors.h"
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
/// This is only for the copy of a dying process.
void forget_shutdown();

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

/// Counts an error that has come out of our own Python. A signal handler can run in there too, and
/// what that raises is instead raised again when Python next runs.
void swallow(const char* where, const py::error_already_set& error);

/// Runs work that holds the GIL and raises no alarm, so that no failure in it reaches the program.
/// The result is false after one.
template <class Work>
bool without_failing(const char* where, const Work& work) {
  try {
    work();
    return true;
  } catch (const py::error_already_set& error) {
    swallow(where, error);
  } catch (const std::exception& error) {
    detail::count_own_error(where, error.what());
  }
  return false;
}

/// Calls one of the answers where a failure must not reach the program. Returns None if it fails.
template <class... Args>
py::object ask_python(const char* function, Args&&... args) {
  const py::error_scope pending;
  try {
    return answers().attr(function)(std::forward<Args>(args)...);
  } catch (const py::error_already_set& error) {
    swallow(function, error);
    return py::none();
  }
}

}  // namespace torchblame::python
