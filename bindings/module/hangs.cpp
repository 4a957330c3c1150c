// Where Python tells the record of a job and its groups, and is asked to look at a stall.

#include <pybind11/stl.h>

#include "anomaly/base/own_record.h"
#include "anomaly/record/collective_calls.h"
#include "anomaly/record/lines.h"
#include "anomaly/stall/exchange.h"
#include "anomaly/stall/interrupts.h"
#include "anomaly/stall/size_origins.h"
#include "anomaly/stall/watchdog.h"
#include "bindings/module/entry_points.h"
#include "bindings/viewer/stored.h"

namespace torchblame::python {
namespace {

PyObject* look_at_stall = nullptr;

// Python may end this thread as it shuts down, and then nothing of its own may be destroyed.
detail::LookResult look() {
  constexpr double kNever = 1e9;
  detail::LookResult result{kNever, false};
  const auto* gil = new Gil();
  if (*gil) {
    PyObject* answer = PyObject_CallNoArgs(look_at_stall);
    int is_local = 0;
    if (answer == nullptr ||
        PyArg_ParseTuple(answer, "dp", &result.seconds_to_next, &is_local) == 0)
      PyErr_Clear();
    result.is_job_on_this_machine = is_local != 0;
    Py_XDECREF(answer);
  }
  delete gil;
  return result;
}

// A cast by type would need symbols that a build of torch without c10d lacks.
c10d::Store* store_in(py::handle store) {
  const auto* instance = reinterpret_cast<const py::detail::instance*>(store.ptr());
  return store.is_none() || !instance->simple_layout
             ? nullptr
             : static_cast<c10d::Store*>(instance->simple_value_holder[0]);
}

void watch_job(py::handle store, const std::string& host, int port, const std::string& prefix,
               const py::bytes& path_prefix, py::object call) {
  look_at_stall = call.release().ptr();
  detail::open_exchange(
      {store_in(store), host, port, prefix, path_prefix, detail::own_record()->rank});
  detail::watch_rank(look);
}

void leave_job(py::handle how, bool is_job_on_this_machine) {
  detail::Leaving leaving{};
  stored::read(how, "leaving", leaving, stored::From::OwnCode);
  without_gil([&] { detail::leave_job(leaving, is_job_on_this_machine); });
}

std::optional<std::vector<py::bytes>> read_accounts(const std::vector<std::int64_t>& ranks,
                                                    bool is_last_chance) {
  std::optional<std::vector<std::string>> accounts;
  without_gil([&] { accounts = detail::read_accounts(ranks, is_last_chance); });
  if (!accounts) return std::nullopt;
  return std::vector<py::bytes>(accounts->begin(), accounts->end());
}

void record_awaited_worker(const py::bytes& account) {
  const std::string_view text = account;
  detail::JobRecord* job = text.empty() ? detail::own_job() : detail::add_own_job();
  if (job == nullptr) return;
  job->awaited_at = detail::record_time();
  job->awaited_worker.set(text.size() <= job->awaited_worker.capacity() ? text : "");
}

}  // namespace

void bind_hangs(py::module_& module) {
  module.def("begin_job", detail::begin_job);
  module.def("record_group", detail::record_group);
  module.def("watch_job", watch_job);
  module.def("leave_job", leave_job);
  module.def("read_accounts", read_accounts);
  module.def("latest_interrupt", [] {
    const auto [signal, time] = detail::latest_interrupt();
    return std::pair(signal, time);
  });
  module.def("count_batch", detail::count_batch);
  module.def("record_size_origins", detail::record_size_origins);
  module.def("record_awaited_worker", record_awaited_worker);
  module.def("own_record_path", [] { return py::bytes(detail::own_record_path()); });
}

}  // namespace torchblame::python
