#pragma once

#include "bindings/cpython/interpreter.h"

// The parts of the module `torchblame._C`, which `_C.pyi` describes.

namespace torchblame::python {

void bind_scopes(py::module_& module);
void bind_guards(py::module_& module);
void bind_training(py::module_& module);
void bind_fused(py::module_& module);
void bind_kept_graphs(py::module_& module);
void bind_loader(py::module_& module);
void bind_errors(py::module_& module);
void bind_findings(py::module_& module);
void bind_memory(py::module_& module);
void bind_checks(py::module_& module);
void bind_process_end(py::module_& module);
void bind_deaths(py::module_& module);
void bind_hangs(py::module_& module);

}  // namespace torchblame::python
