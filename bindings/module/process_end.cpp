// Lets Python see the ends of a process that run no hook: `os._exit`, `os.exec*`, SIGTERM, and the
// `SystemExit` that nothing has caught.

#include "anomaly/base/process_end.h"

#include <algorithm>
#include <utility>

#include "anomaly/base/own_errors.h"
#include "anomaly/base/own_record.h"
#include "anomaly/death/signals.h"
#include "anomaly/graph/graph.h"
#include "anomaly/stall/interrupts.h"
#include "bindings/cpython/builtins.h"
#include "bindings/cpython/convert.h"
#include "bindings/cpython/python_compat.h"
#include "bindings/module/entry_points.h"

namespace torchblame::python {
namespace {

using FastFunction = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t);
using FastKeywordFunction = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t, PyObject*);

FastKeywordFunction pythons_os_exit = nullptr;
FastFunction pythons_execv = nullptr;
FastKeywordFunction pythons_execve = nullptr;
FastFunction pythons_signal = nullptr;
FastFunction pythons_sys_exit = nullptr;
PyObject* before_os_exit = nullptr;
PyObject* before_exec = nullptr;
PyObject* after_failed_exec = nullptr;
PyObject* on_final_exit = nullptr;

PyObject* os_exit(PyObject* module, PyObject* const* args, Py_ssize_t count, PyObject* names) {
  const Py_ssize_t given = count + (names == nullptr ? 0 : PyTuple_GET_SIZE(names));
  if (given != 1 || !PyLong_Check(args[0])) return pythons_os_exit(module, args, count, names);
  const auto status =
      py::reinterpret_steal<py::object>(PyObject_CallOneArg(before_os_exit, args[0]));
  PyErr_Clear();  // Nothing keeps the process from ending.
  detail::remove_own_record();
  PyObject* const chosen = status ? status.ptr() : args[0];
  return pythons_os_exit(module, &chosen, count, names);
}

template <auto& Pythons, class... Arguments>
PyObject* exec(Arguments... arguments) {
  Py_XDECREF(PyObject_CallNoArgs(before_exec));
  PyErr_Clear();
  detail::remove_own_record();
  PyObject* const failure = Pythons(arguments...);
  const py::error_scope pending;
  Py_XDECREF(PyObject_CallNoArgs(after_failed_exec));
  PyErr_Clear();
  return failure;
}

PyObject* set_handler(PyObject* module, PyObject* const* args, Py_ssize_t count) {
  PyObject* previous = pythons_signal(module, args, count);
  detail::take_sigterm();
  detail::take_fatal_signals();
  detail::overhear_new_handlers();
  return previous;
}

// Python reads the code of the exception that ends it, and by then no frame is left.
PyObject* attribute_of_exit(PyObject* request, PyObject* name) {
  if (PyEval_GetFrame() == nullptr && PyUnicode_CompareWithASCIIString(name, "code") == 0) {
    if (PyObject* const call = std::exchange(on_final_exit, nullptr)) {
      Py_XDECREF(PyObject_CallOneArg(call, request));
      PyErr_Clear();
    }
  }
  return PyObject_GenericGetAttr(request, name);
}

// To save a checkpoint only copies tensors.
bool has_computed_since(std::uint64_t tick) {
  const detail::Graph graph(tick);
  return std::ranges::any_of(graph.values(), [&](const detail::Value& each) {
    return each.sets_values() && !each.reads.empty() && !each.op->only_copies();
  });
}

PyObject* sys_exit(PyObject* module, PyObject* const* args, Py_ssize_t count) {
  pythons_sys_exit(module, args, count);
  make_exception_object();
  return nullptr;
}

}  // namespace

void bind_process_end(py::module_& module) {
  module.def("fail_at_exit", detail::fail_at_exit);
  module.def("call_before_os_exit", [](py::object choose_status) {
    before_os_exit = choose_status.release().ptr();
    wrap_builtin("os", "_exit", METH_FASTCALL | METH_KEYWORDS, &os_exit, pythons_os_exit);
  });
  module.def("call_on_final_exit", [](py::object call) {
    on_final_exit = call.release().ptr();
    reinterpret_cast<PyTypeObject*>(PyExc_SystemExit)->tp_getattro = attribute_of_exit;
    wrap_builtin("sys", "exit", METH_FASTCALL, &sys_exit, pythons_sys_exit);
  });
  module.def("call_around_exec", [](py::object before, py::object after_failure) {
    before_exec = before.release().ptr();
    after_failed_exec = after_failure.release().ptr();
    wrap_builtin<FastFunction>("os", "execv", METH_FASTCALL, exec<pythons_execv>, pythons_execv);
    wrap_builtin<FastKeywordFunction>("os", "execve", METH_FASTCALL | METH_KEYWORDS,
                                      exec<pythons_execve>, pythons_execve);
  });
  module.def("say_last_words_on", [](int signal) {
    detail::say_last_words_on(signal);
    wrap_builtin("_signal", "signal", METH_FASTCALL, &set_handler, pythons_signal);
  });
  module.def("has_computed_since", has_computed_since);
  module.def("expect_last_words", detail::expect_last_words);
  module.def("is_terminating", detail::is_terminating);
  module.def("terminate_within",
             [](int seconds) { detail::terminate_within(std::chrono::seconds(seconds)); });
  module.def("terminate_now", detail::terminate_now);
  module.def("own_errors", [] {
    return py::make_tuple(detail::own_error_count(), from_utf8(detail::first_own_error()));
  });
}

}  // namespace torchblame::python
