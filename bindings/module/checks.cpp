#include <pybind11/stl.h>

#include <array>
#include <memory>
#include <utility>

#include "anomaly/alarms/queued.h"
#include "anomaly/ops/accelerator.h"
#include "anomaly/session/finite_checks.h"
#include "bindings/cpython/convert.h"
#include "bindings/cpython/report_dict.h"
#include "bindings/cpython/stack.h"
#include "bindings/module/entry_points.h"
#include "bindings/viewer/stored.h"
#include "cuda_assert/checks/check.h"
#include "cuda_assert/checks/predicate.h"

namespace torchblame::python {
namespace {

/// The line that compiled code was traced from.
struct TracedLine {
  std::shared_ptr<const Blame> blame;
};

std::shared_ptr<const Blame> to_traced_line(py::handle traced_line) {
  return traced_line.is_none() ? nullptr : traced_line.cast<const TracedLine&>().blame;
}

OnFail to_on_fail(int index) {
  return static_cast<OnFail>(index);
}

void check(py::handle condition, py::handle message, int on_fail, py::handle traced_line) {
  const at::Tensor& tensor = to_tensor(condition);
  if (detail::holds_at_once(tensor)) {
    detail::deliver_queued(false);  // Nearly always nothing, so not worth giving up the GIL.
    return;
  }
  const std::string text = to_utf8(message);
  const detail::CheckRequest request{text, to_on_fail(on_fail), to_traced_line(traced_line)};
  without_gil([&] { detail::run_check(tensor, request); });
}

void run_predicate(const detail::Predicate& predicate, py::handle tensors,
                   const std::vector<detail::Keyword>& keywords, py::handle message, int on_fail,
                   py::handle traced_line) {
  const std::vector<at::Tensor> operands = tensors_in(tensors);
  const std::string text = to_utf8(message);
  const detail::CheckRequest request{text, to_on_fail(on_fail), to_traced_line(traced_line)};
  without_gil([&] { predicate(operands, keywords, request); });
}

}  // namespace

void bind_checks(py::module_& module) {
  py::class_<TracedLine>(module, "TracedLine", py::module_local())
      .def(py::init([](py::handle report) {
        return TracedLine{std::make_shared<const Blame>(stored::read_report(report).blame)};
      }));
  module.def("blame_of", [](py::handle frames) {
    Report report;
    detail::point_at(report.blame, to_stack(frames));
    return py::object(to_dict(report)["blame"]);
  });
  module.def("check", check);
  module.def("fail_range_check", [](py::handle range, py::handle message, py::handle traced_line) {
    detail::RangeFacts facts;
    stored::read(range, "range", facts, stored::From::OwnCode);
    const std::string text = to_utf8(message);
    detail::fail_range_check({text, OnFail::Raise, to_traced_line(traced_line)}, std::move(facts));
  });
  module.def("check_finite", [](py::handle object, py::handle traced_line) {
    const at::Tensor& tensor = to_tensor(object);
    const auto blame = to_traced_line(traced_line);
    without_gil([&] { detail::check_finite_now(tensor, blame.get()); });
  });
  module.def("check_returned_loss", [](py::handle object) {
    const at::Tensor& loss = to_tensor(object);
    without_gil([&] { detail::check_returned_loss(loss); });
  });
  py::class_<detail::Predicate>(module, "Predicate", py::module_local())
      .def(py::init<std::string, std::vector<detail::Keyword>>())
      .def("__call__", run_predicate);
  // For the tests, which give it to the CUDA Toolkit.
  module.def("predicate_program", [](std::string source, std::vector<detail::Keyword> defaults) {
    return detail::PredicateSource(std::move(source), std::move(defaults))
        .program(std::array{c10::kHalf, c10::kLong}, c10::kHalf);
  });
  module.def("wait_briefly", [] {
    bool finished = false;
    without_gil([&] { finished = detail::accelerator().wait_briefly(); });
    return finished;
  });
}

}  // namespace torchblame::python
