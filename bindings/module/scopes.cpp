#include <pybind11/stl.h>

#include <memory>
#include <utility>

#include "anomaly/alarms/held.h"
#include "anomaly/alarms/last_update.h"
#include "anomaly/alarms/queued.h"
#include "anomaly/base/progress.h"
#include "anomaly/base/shield.h"
#include "anomaly/base/switches.h"
#include "anomaly/explain/make_report.h"
#include "anomaly/nonfinite/deferred/journal.h"
#include "anomaly/session/scope.h"
#include "anomaly/session/surveys.h"
#include "bindings/cpython/report_dict.h"
#include "bindings/module/entry_points.h"
#include "torchblame/anomaly.h"

namespace torchblame::python {
namespace {

using detail::Policy;

std::function<void(const Report&)> to_handler(const py::object& callable) {
  // The policy may be copied and freed on any thread.
  const std::shared_ptr<PyObject> owned(callable.inc_ref().ptr(), [](PyObject* object) {
    if (const Gil gil; gil) Py_DECREF(object);
  });
  return [owned](const Report& report) {
    if (const Gil gil; gil)
      answers().attr("call_handler")(py::handle(owned.get()), to_dict(report));
  };
}

// Reads a `torchblame._util.options.Options`, which has validated its fields.
std::shared_ptr<Policy> make_policy(py::handle chosen) {
  Options options;
  options.check_nan = chosen.attr("check_nan").cast<bool>();
  const py::object on_anomaly = chosen.attr("on_anomaly");
  if (PyCallable_Check(on_anomaly.ptr()) != 0) {
    options.handler = to_handler(on_anomaly);
  } else if (to_utf8(on_anomaly) == "warn") {
    options.on_anomaly = OnAnomaly::Warn;
  }
  const py::object max_skips = chosen.attr("max_skips");
  const bool is_auto = py::isinstance<py::str>(max_skips);
  options.max_skips = is_auto ? 0 : max_skips.cast<int>();
  const std::string scan = to_utf8(chosen.attr("scan"));
  if (scan != "auto") options.scan = scan == "every_op" ? ScanMode::EveryOp : ScanMode::AtBackward;
  const py::object on_finding = chosen.attr("on_finding");
  if (PyCallable_Check(on_finding.ptr()) != 0) {
    options.finding_handler = to_handler(on_finding);
  } else if (const std::string name = to_utf8(on_finding); name != "log") {
    options.on_finding = name == "raise" ? OnFinding::Raise : OnFinding::Off;
  }
  options.ignore = chosen.attr("ignore").cast<std::vector<std::string>>();
  auto policy = std::make_shared<Policy>(std::move(options));
  policy->holds_alarms = is_auto;
  return policy;
}

template <class Work>
void at_end_of_scope(const Work& work) {
  without_gil([&] { detail::shielded("the end of a scope", work); });
}

}  // namespace

void bind_scopes(py::module_& module) {
  py::class_<Policy, std::shared_ptr<Policy>>(module, "Policy", py::module_local())
      .def(py::init(&make_policy))
      .def_readwrite("is_of_run", &Policy::is_of_run);
  module.def("first_run_policy", [] {
    auto policy = std::make_shared<Policy>(Options());
    policy->precedes_rerun = true;
    return policy;
  });
  module.def("is_under_run_policy", detail::is_under_run_policy);
  module.def("next_tick", detail::next_tick);
  module.def("is_tracing_nodes", detail::is_tracing_nodes);
  module.def("is_scanning_ops", detail::is_scanning_ops);
  module.def("is_guarding_steps",
             [] { return detail::is_tracing_nodes() || detail::has_own_policy(); });
  module.def("torch_switch", [] {
    const detail::TorchSwitch state = detail::torch_switch();
    return std::pair(state.enabled, state.check_nan);
  });
  module.def("set_torch_switch",
             [](bool enabled, bool check_nan) { detail::set_torch_switch({enabled, check_nan}); });
  module.def("deliver_queued",
             [](bool wait) { at_end_of_scope([wait] { detail::deliver_queued(wait); }); });
  module.def("end_journal", [] { at_end_of_scope([] { detail::end_journal(); }); });
  module.def("journal_length", detail::journal_length);
  module.def("flush", [] { without_gil(flush); });
  module.def("settle", [](const std::shared_ptr<Policy>& policy) {
    at_end_of_scope([&] {
      detail::settle(policy.get());
      if (policy) detail::conclude_findings();
    });
  });
  module.def("settle_all", [] {
    at_end_of_scope([] {
      detail::review_held(detail::Deadline::End, nullptr);
      detail::deliver_last_update();
      detail::conclude_findings();
    });
  });
  module.def("settle_after_failure", [](bool do_others_go_on) {
    at_end_of_scope([&] {
      detail::review_held(do_others_go_on ? detail::Deadline::EndOfThread : detail::Deadline::End,
                          nullptr, true);
    });
  });
  module.def("log_queued", [](const std::shared_ptr<Policy>& policy) {
    at_end_of_scope([&] { detail::log_queued(policy.get()); });
  });
  module.def("start_afresh", detail::start_afresh);
  module.def("reports_made", detail::reports_made);
  module.def("optimizer_steps", [] { return detail::total_progress().optimizer_steps; });
  module.def("backward_calls", [] { return detail::total_progress().backward_calls; });
}

}  // namespace torchblame::python
