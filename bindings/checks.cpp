#include "anomaly/audit.h"
#include "bindings/convert.h"
#include "bindings/entry_points.h"

namespace torchblame::python {

void bind_checks(py::module_& module) {
  module.def("check_finite", [](py::handle object) {
    const at::Tensor& tensor = to_tensor(object);
    without_gil([&] { detail::check_finite_now(tensor); });
  });
}

}  // namespace torchblame::python
