// Where Python opens the process's record, and adds to it what only Python knows.

#include <pybind11/stl.h>
#include <torch/csrc/Storage.h>

#include <atomic>

#include "anomaly/base/own_record.h"
#include "anomaly/base/thread_state.h"
#include "anomaly/death/signals.h"
#include "anomaly/record/process_growth.h"
#include "anomaly/record/running_op.h"
#include "anomaly/stall/watchdog.h"
#include "bindings/cpython/frozen.h"
#include "bindings/cpython/storage_slots.h"
#include "bindings/module/entry_points.h"

namespace torchblame::python {
namespace {

using detail::Lull;
using detail::own_record;
using detail::ProcessRecord;

PyObject* on_growth = nullptr;
std::atomic<bool> is_growth_call_pending{false};

[[maybe_unused]] const bool forgets_growth_call =
    detail::on_fork([] { is_growth_call_pending = false; });

void call_on_growth(Lull when) {
  without_failing("the growth of the process", [&] {
    const py::object mark =
        py::handle(on_growth)(when == Lull::BetweenSteps, detail::process_size().own);
    detail::set_growth_mark(when, mark.cast<std::int64_t>());
  });
}

// No Python may run inside an op, so the main thread makes the call when it next runs some.
void react_to_growth(Lull when) {
  if (is_shut_down()) return;
  if (detail::thread_state().running_call == nullptr && PyGILState_Check() != 0)
    return call_on_growth(when);
  const auto call = [](void* is_between_steps) {
    call_on_growth(is_between_steps != nullptr ? Lull::BetweenSteps : Lull::WithinStep);
    is_growth_call_pending = false;
    return 0;
  };
  if (!is_growth_call_pending.exchange(true) &&
      Py_AddPendingCall(call, when == Lull::BetweenSteps ? on_growth : nullptr) != 0)
    is_growth_call_pending = false;
}

bool open_record(const py::bytes& path, const std::string& about, bool is_first_process) {
  if (!detail::open_own_record(path, about, is_first_process)) return false;
  detail::thread_state().recorded = detail::add_recorded_thread();
  detail::watch_large_requests();
  wrap_storage_slots();
  return true;
}

// `faulthandler` is a part of the interpreter, and a worker's handlers are a part of torch's
// bindings.
void take_signals(bool also_from_faulthandler) {
  detail::take_fatal_signals(also_from_faulthandler ? reinterpret_cast<void*>(&Py_Initialize)
                                                    : nullptr);
}

void become_worker() {
  if (ProcessRecord* record = own_record()) record->is_worker = true;
  detail::take_fatal_signals(static_cast<const void*>(&THPStorageClass));
  detail::watch_worker();
}

void begin_fetch(py::handle index) {
  detail::RecordedThread* thread = detail::thread_state().recorded;
  if (thread == nullptr) return;
  detail::record_progress();
  thread->samples.clear();
  const bool is_batch = PyList_Check(index.ptr()) || PyTuple_Check(index.ptr());
  const std::span<PyObject* const> indices =
      is_batch ? std::span<PyObject* const>(PySequence_Fast_ITEMS(index.ptr()),
                                            PySequence_Fast_GET_SIZE(index.ptr()))
               : std::span<PyObject* const>(&index.ptr(), 1);
  for (PyObject* each : indices) {
    if (!PyLong_CheckExact(each) || thread->samples.is_full()) break;
    int overflows = 0;
    const std::int64_t value = PyLong_AsLongLongAndOverflow(each, &overflows);
    if (overflows == 0) thread->samples.push_back(value);
  }
  thread->sample_count = std::ssize(indices);
  thread->fetching_since = detail::record_time();
  thread->is_fetching = true;
}

void end_fetch() {
  detail::RecordedThread* thread = detail::thread_state().recorded;
  if (thread == nullptr) return;
  thread->is_fetching = false;
  detail::look_for_growth(Lull::BetweenSteps);
}

void record_rank(std::optional<std::int64_t> rank) {
  if (ProcessRecord* record = own_record(); record != nullptr && rank) {
    record->rank = *rank;
    record->has_rank = true;
  }
}

void record_growth(double seconds, std::int64_t kills_for_memory, std::int64_t most_size,
                   const std::optional<std::string>& search) {
  ProcessRecord* record = own_record();
  if (record == nullptr) return;
  record->grows_until = detail::record_time() + seconds;
  record->kills_for_memory = kills_for_memory;
  record->most_size = most_size;
  if (search && search->size() <= record->search.capacity()) record->search.set(*search);
}

}  // namespace

void bind_deaths(py::module_& module) {
  module.def("open_record", open_record);
  module.def("read_deaths_with",
             [](const std::vector<std::string>& command, int first_process, py::handle module_class,
                const py::tuple& wrapped, const py::tuple& wrappers) {
               detail::set_death_reader(command, first_process);
               detail::set_frozen_program(frozen_python(module_class, wrapped, wrappers));
             });
  module.def("remove_record", detail::remove_own_record);
  module.def("take_signals", take_signals);
  module.def("become_worker", become_worker);
  module.def("begin_fetch", begin_fetch);
  module.def("end_fetch", end_fetch);
  module.def("record_rank", record_rank);
  module.def("record_growth", record_growth);
  module.def("call_on_growth", [](py::object call) {
    on_growth = call.release().ptr();
    detail::watch_growth(react_to_growth);
  });
}

}  // namespace torchblame::python
