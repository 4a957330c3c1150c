#pragma once

#include "bindings/cpython/interpreter.h"
#include "exceptions/report/frames.h"

// The one rule that says whose code a file holds, for the walks of stacks and for reports alike.

namespace torchblame::python {

/// Each of these ends with a slash.
void set_known_folders(py::handle torch, py::handle ours, py::handle standard_library,
                       py::handle scripts);

/// `file` and `caller` are the file names of a frame and of the one before it, which may be null.
/// `function` is the frame's name. Strings never change, so this needs no GIL.
detail::Owner owner_of(PyObject* file, PyObject* caller, PyObject* function);

}  // namespace torchblame::python
