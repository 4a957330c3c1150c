// The module `torchblame._deaths`. It needs no torch, so any process of a run can read the record
// of one that has died.

#include <cstring>
#include <memory>

#include "bindings/viewer/stored.h"
#include "exceptions/report/account.h"
#include "exceptions/rules/deaths.h"
#include "exceptions/rules/torch_messages.h"
#include "exceptions/wording/words.h"

namespace torchblame::python {
namespace {

using detail::ProcessRecord;

std::unique_ptr<ProcessRecord> record_in(const py::bytes& content) {
  const std::string_view bytes = content;
  auto record = std::make_unique<ProcessRecord>();
  if (bytes.size() >= detail::kShortRecordBytes && bytes.size() <= sizeof(ProcessRecord))
    std::memcpy(record.get(), bytes.data(), bytes.size());
  if (record->format != ProcessRecord::kFormat) throw py::value_error("this is no record of ours");
  return record;
}

// These are the fields of `Record` in _launch/records.py.
py::dict summarise(const py::bytes& content) {
  const auto record = record_in(content);
  py::dict fields;
  fields["about"] = py::bytes(record->about.view());
  fields["search"] = py::bytes(record->search.view());
  fields["process"] = record->process;
  fields["is_first_process"] = record->is_first_process;
  fields["is_worker"] = record->is_worker;
  fields["is_rank"] = record->has_rank && !record->is_worker;
  fields["has_trained"] = record->training_thread != 0;
  fields["signal"] = record->signal.number;
  fields["ended_at"] = record->signal.number != 0 ? record->signal.time : record->active_at;
  fields["active_at"] = record->active_at;
  fields["size"] = record->size + record->request;
  fields["kills_for_memory"] = record->kills_for_memory;
  fields["job"] = py::bytes(record->job.key.view());
  fields["rank"] = record->rank;
  fields["ranks"] = record->job.ranks;
  fields["joined_at"] = record->job.joined_at;
  fields["has_left"] = record->job.leaving != detail::Leaving::NotYet;
  fields["has_timed_out"] =
      detail::wait_end_in(record->signal.uncaught.view()) == detail::WaitEnd::Timeout;
  fields["has_account"] = record->has_job;
  fields["seen_at"] = std::max(record->active_at, record->job.standing.seen_at);
  return fields;
}

template <class T>
T parsed(py::handle data) {
  T value;
  stored::read(data, "record", value, stored::From::OwnCode);
  return value;
}

}  // namespace

PYBIND11_MODULE(_deaths, module) {
  module.attr("RECORD_BYTES") = sizeof(ProcessRecord);
  module.def("summarise", summarise);
  module.def("diagnose", [](const py::bytes& content, py::handle aftermath) {
    return stored::write(
        detail::explain_death(*record_in(content), parsed<detail::Aftermath>(aftermath)));
  });
  module.def("account_of", [](const py::bytes& content, double now) {
    return py::bytes(detail::account_of(*record_in(content), now));
  });
  module.def("wait_end_in", [](py::handle message) {
    return stored::write(detail::wait_end_in(to_utf8(message)));
  });
  module.def("put_into_words", [](py::handle diagnosis) {
    return stored::write_report(detail::put_into_words(parsed<detail::Diagnosis>(diagnosis)));
  });
}

}  // namespace torchblame::python
