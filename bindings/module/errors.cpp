#include "anomaly/explain/errors.h"

#include <pybind11/stl.h>

#include <utility>

#include "anomaly/alarms/deliver.h"
#include "anomaly/explain/make_report.h"
#include "anomaly/session/backward.h"
#include "anomaly/stacks/throw_site.h"
#include "bindings/cpython/convert.h"
#include "bindings/cpython/report_dict.h"
#include "bindings/cpython/stack.h"
#include "bindings/module/entry_points.h"
#include "bindings/viewer/stored.h"
#include "exceptions/rules/torch_messages.h"

namespace torchblame::python {
namespace {

// From an op's name and a dictionary of its tensors and numbers.
detail::OpFailure reconstruct(const py::tuple& layer_call, std::string_view message) {
  const auto values = layer_call[1].cast<py::dict>();
  std::vector<detail::ArgumentInfo> arguments;
  for (const auto [name, value] : values) arguments.push_back({to_utf8(name)});
  detail::Call call(detail::pseudo_op(to_utf8(layer_call[0]), std::move(arguments)));
  std::size_t index = 0;
  for (const auto [name, value] : values) {
    if (is_tensor(value)) {
      call.add(index, to_tensor(value));
    } else if (py::isinstance<py::int_>(value)) {
      call.add(index, value.cast<double>());
    }
    ++index;
  }
  return detail::describe_failure(call, message);
}

detail::Diagnosis explain(const detail::Raised& raised, const py::object& backward_call) {
  if (backward_call.is_none()) return detail::explain_error(raised);
  const auto* call = backward_call.cast<py::capsule>().get_pointer<detail::BackwardCall>();
  return detail::explain_backward_error(raised, call->request(), call->trace());
}

py::dict report_error(py::handle type, py::handle message, py::handle frames, py::handle rejected,
                      const py::object& layer_call, const py::dict& variables, py::handle facts,
                      const py::object& backward_call, py::handle callback_site) {
  detail::Raised raised{to_utf8(type), to_utf8(message), to_stack(frames), tensors_in(rejected)};
  if (!layer_call.is_none()) {
    raised.reconstructed = reconstruct(layer_call, raised.message);
    raised.disagreement = property_from_name(layer_call.attr("disagreement"));
  }
  for (const auto [name, tensor] : variables)
    raised.variables.emplace_back(to_utf8(name), detail::seen_now(to_tensor(tensor)));
  stored::read(facts, "facts", raised.frames, stored::From::OwnCode);
  detail::Diagnosis diagnosis = explain(raised, backward_call);
  if (!callback_site.is_none())
    detail::relate_callback(diagnosis, stored::read_report(callback_site).blame);
  return to_dict(detail::make_report(std::move(diagnosis)));
}

void raise_after_rerun(py::handle first, py::handle second, std::optional<std::string> other_error,
                       bool had_changed_weights) {
  detail::Diagnosis diagnosis = detail::after_rerun(
      diagnosis_from_dict(first),
      second.is_none() ? std::nullopt : std::optional(diagnosis_from_dict(second)));
  diagnosis.evidence.rerun = {!second.is_none(), std::move(other_error), had_changed_weights};
  detail::deliver(detail::make_report(std::move(diagnosis)), detail::Channel::Raise);
}

// (file, line, function) for each native frame, if the latest C++ error came from under `frames`.
py::list native_frames(py::handle frames) {
  py::list rows;
  const auto last = detail::native_frames_of_last_error();
  const detail::Stack python = to_stack(frames);
  if (!last || last->python.empty() || python.empty() ||
      last->python.back().file != python.back().file ||
      last->python.back().line != python.back().line) {
    return rows;
  }
  for (const detail::StackFrame& frame : last->native) {
    rows.append(py::make_tuple(from_utf8(frame.file), frame.line, from_utf8(frame.function)));
  }
  return rows;
}

}  // namespace

void bind_errors(py::module_& module) {
  module.def("report_error", report_error);
  module.def("raise_after_rerun", raise_after_rerun);
  // For the tests, which show that a report's words rest on its typed fields alone.
  module.def("make_report", [](py::handle diagnosis) {
    return to_dict(detail::make_report(diagnosis_from_dict(diagnosis)));
  });
  module.def("mentions_non_finite",
             [](py::handle message) { return detail::mentions_non_finite(to_utf8(message)); });
  module.def("keep_native_frames", detail::keep_throw_sites);
  module.def("native_frames", native_frames);
}

}  // namespace torchblame::python
