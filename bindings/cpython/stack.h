#pragma once

#include "anomaly/stacks/trace.h"
#include "bindings/cpython/interpreter.h"

namespace torchblame::python {

/// Makes Python's frames the source of all traces. `module_call` is the code of the function
/// whose first argument is the module being called.
void use_python_frames(py::handle module_call);

/// Walks frames through the public API alone, as on an interpreter whose layout is unknown.
void force_public_walk(bool on);

/// This thread's frames as (code, offset, module or None), outermost first.
py::list current_frames();

/// The same for a stack that has been kept.
py::list frames_of(const detail::Trace& trace);

/// Calls `function` as if from the frames `rows`: each trace that is taken meanwhile has them in
/// place of the caller's.
py::object call_from(const py::list& rows, const py::object& function, const py::tuple& args,
                     const py::dict& kwargs);

/// From the rows that `torchblame._frames.describe` returns.
detail::Stack to_stack(py::handle rows);

/// The fields of a `torchblame._introspect.syntax.Position` for each frame that can be blamed.
py::list positions_of(detail::Frames stack);

/// The living modules that have been in a trace.
py::list known_modules();

/// A frame's variables. Unlike `f_locals`, this leaves no copy of them behind in the frame.
py::dict variables_of(py::handle frame);

}  // namespace torchblame::python
