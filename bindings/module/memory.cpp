// The report on memory that has run out.

#include <c10/util/ScopeExit.h>
#include <pybind11/stl.h>

#include "anomaly/explain/make_report.h"
#include "anomaly/explain/memory_reserve.h"
#include "anomaly/explain/out_of_memory.h"
#include "anomaly/session/backward.h"
#include "bindings/cpython/convert.h"
#include "bindings/cpython/holdings.h"
#include "bindings/cpython/report_dict.h"
#include "bindings/cpython/stack.h"
#include "bindings/module/entry_points.h"

namespace torchblame::python {
namespace {

// `program` is a `torchblame._runtime.out_of_memory.Program`.
class PythonNames final : public detail::HoldingNames {
 public:
  PythonNames(py::handle program, const Holdings& holdings)
      : program_(program), holdings_(holdings) {}

  std::string name_of(std::size_t holding) override {
    const auto [root, path] = holdings_.path_to(holding);
    return to_utf8(program_.attr("name_of")(root, path));
  }

  std::optional<Store> store_into(std::size_t holding,
                                  std::span<const detail::MadeAt> origins) override {
    const auto [root, path] = holdings_.path_to(holding);
    py::list made;
    for (const detail::MadeAt& origin : origins) made.append(positions_of(origin.stack));
    const bool is_container = holdings_.all[holding].entries > 0;
    const py::object found = program_.attr("store_into")(root, path, is_container, made);
    if (found.is_none()) return std::nullopt;
    const auto [frame, is_cache] = found.cast<std::pair<py::object, bool>>();
    return Store{to_stack(py::make_tuple(frame)), is_cache};
  }

  std::size_t frames_to_assignment(std::size_t holding) override {
    const auto [root, path] = holdings_.path_to(holding);
    return program_.attr("frames_to_assignment")(root, path).cast<std::size_t>();
  }

  std::size_t frames_to_comprehension() override {
    return program_.attr("frames_to_comprehension")().cast<std::size_t>();
  }

 private:
  py::handle program_;
  const Holdings& holdings_;
};

// The result is None if a healthy process could not be searched safely just now.
py::object search_holders(detail::OutOfMemory error, py::handle program, double seconds) {
  // A collection would run the program's finalisers, and free what is being counted.
  const int was_collecting = PyGC_Disable();
  const auto resume = c10::make_scope_exit([&] {
    if (was_collecting != 0) PyGC_Enable();
  });
  if (error.shortage.device == "cpu") error.shortage.resident = detail::process_size().resident;
  detail::TimeLimit limit(seconds);
  const Holdings holdings(program.attr("rounds"), program.attr("barriers"), limit);
  error.is_search_short = holdings.has_run_out_of_memory;
  const auto model = state_in(program.attr("state_of")(holdings.modules, holdings.owners_of_state));
  error.stack = to_stack(program.attr("failing_frames")());
  PythonNames names(program, holdings);
  detail::Diagnosis diagnosis = detail::start_diagnosis(detail::ReportKind::OutOfMemory);
  // A backward pass frees what graphs have saved without the GIL, but needs that to begin.
  if (!error.shortage.has_failed && detail::BackwardCall::is_any_running()) return py::none();
  detail::explain_out_of_memory(diagnosis, error, model, holdings.all, names, limit);
  return to_dict(detail::make_report(std::move(diagnosis)));
}

py::object report_out_of_memory(py::handle type, py::handle message, py::handle program,
                                bool in_backward, double seconds) {
  return search_holders({.type = to_utf8(type),
                         .shortage = detail::shortage_in(to_utf8(type), to_utf8(message)).value(),
                         .message = to_utf8(message),
                         .in_backward = in_backward},
                        program, seconds);
}

py::object report_growth(py::handle program, std::optional<std::int64_t> limit,
                         std::optional<std::int64_t> left, std::int64_t growth,
                         const py::dict& earlier, double seconds) {
  if (detail::BackwardCall::is_any_running()) return py::none();
  detail::OutOfMemory growing{
      .shortage = {.has_failed = false, .limit = limit, .left = left, .growth = growth}};
  for (const auto [name, bytes] : earlier)
    growing.earlier_holders[to_utf8(name)] = bytes.cast<std::int64_t>();
  return search_holders(std::move(growing), program, seconds);
}

}  // namespace

void bind_memory(py::module_& module) {
  module.def("tells_of_shortage", [](py::handle type, py::handle message) {
    return detail::shortage_in(to_utf8(type), to_utf8(message)).has_value();
  });
  module.def("report_out_of_memory", report_out_of_memory);
  module.def("report_growth", report_growth);
  module.def("set_reserve_aside", detail::set_reserve_aside);
  module.def("lend_reserve", detail::lend_reserve);
  module.def("restore_reserve", detail::restore_reserve);
}

}  // namespace torchblame::python
