#pragma once

#include "bindings/cpython/interpreter.h"
#include "exceptions/report/diagnosis.h"
#include "torchblame/errors.h"
#include "torchblame/report.h"

// A report as the plain data of JSON version 1.

namespace torchblame::python {

py::dict to_dict(const Report& report);

/// The typed fields alone, for a worker process to send.
py::dict to_dict(const detail::Diagnosis& diagnosis);
detail::Diagnosis diagnosis_from_dict(py::handle data);
std::optional<detail::Name> name_from_dict(py::handle data);

std::optional<detail::Property> property_from_name(py::handle name);

/// Makes an alarm the pending exception of Python.
void set_python_error(const Error& error);

}  // namespace torchblame::python
