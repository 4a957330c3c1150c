#include "bindings/cpython/report_dict.h"

#include "bindings/viewer/stored.h"

namespace torchblame::python {

py::dict to_dict(const Report& report) {
  return stored::write_report(report);
}

py::dict to_dict(const detail::Diagnosis& diagnosis) {
  return stored::write(diagnosis);
}

detail::Diagnosis diagnosis_from_dict(py::handle data) {
  detail::Diagnosis diagnosis;
  stored::read(data, "report", diagnosis, stored::From::OwnCode);
  return diagnosis;
}

std::optional<detail::Name> name_from_dict(py::handle data) {
  std::optional<detail::Name> name;
  stored::read(data, "name", name, stored::From::OwnCode);
  return name;
}

std::optional<detail::Property> property_from_name(py::handle name) {
  std::optional<detail::Property> property;
  stored::read(name, "property", property, stored::From::OwnCode);
  return property;
}

void set_python_error(const Error& error) {
  // torch raises a RuntimeError for a dead device, and so do we.
  const auto& diagnosis = error.report().diagnosis;
  const bool is_check = dynamic_cast<const CheckError*>(&error) != nullptr &&
                        !(diagnosis && diagnosis->kind == detail::ReportKind::DeviceFault);
  const py::object type = answers().attr(is_check ? "CheckError" : "AnomalyError");
  const py::object raised = ask_python("make_error", type, to_dict(error.report()));
  // At the recursion limit no Python can run, and the text alone must do.
  PyErr_SetObject(type.ptr(),
                  (raised.is_none() ? py::object(from_utf8(error.what())) : raised).ptr());
}

}  // namespace torchblame::python
