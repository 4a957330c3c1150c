#pragma once

#include "bindings/cpython/interpreter.h"

namespace torchblame::python {

/// The instances of `type` among all objects that the collector tracks. Those that `gc.freeze` has
/// hidden are found if they can be reached from the others or from `roots`. This holds the GIL
/// throughout, as another thread may be in the middle of building one of them.
py::list instances_of(const py::type& type, const py::list& roots);

}  // namespace torchblame::python
