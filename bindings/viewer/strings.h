#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <string_view>

// Any `str` as UTF-8, and back. What does not encode is escaped.

namespace torchblame::python {

namespace py = pybind11;

inline std::string to_utf8(py::handle text) {
  const auto bytes = py::reinterpret_steal<py::bytes>(
      PyUnicode_AsEncodedString(text.ptr(), "utf-8", "backslashreplace"));
  if (!bytes) throw py::error_already_set();
  return bytes;
}

inline py::str from_utf8(std::string_view text) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): its size is passed too
  PyObject* decoded = PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace");
  if (decoded == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::str>(decoded);
}

}  // namespace torchblame::python
