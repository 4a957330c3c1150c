#pragma once

#include "bindings/interpreter.h"
#include "torchblame/report.h"

// A report as the plain data of JSON version 1.

namespace torchblame::python {

py::dict to_dict(const Report& report);

/// Throws a ValueError that names a field of the wrong type. Unknown fields are passed over.
Report from_dict(py::handle data);

}  // namespace torchblame::python
