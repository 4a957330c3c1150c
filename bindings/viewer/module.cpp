// The module `torchblame._viewer`. It needs no torch, so a stored report opens without one.

#include "bindings/viewer/stored.h"

namespace torchblame::python {

PYBIND11_MODULE(_viewer, module) {
  module.def("render", [](py::handle data, bool colour) {
    return from_utf8(to_string(stored::read_report(data), colour));
  });
}

}  // namespace torchblame::python
