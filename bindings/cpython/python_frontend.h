#pragma once

namespace torchblame::python {

/// Lets the core ask the interpreter for names, state and a way to warn.
void use_python_frontend();

}  // namespace torchblame::python
