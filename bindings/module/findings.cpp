// Connects the detectors of findings with the program's objects, and with how values leave torch.

#include <pybind11/stl.h>

#include <algorithm>
#include <utility>

#include "anomaly/base/progress.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/findings/describe.h"
#include "anomaly/findings/inference.h"
#include "anomaly/findings/program.h"
#include "anomaly/nonfinite/escapes.h"
#include "anomaly/session/surveys.h"
#include "bindings/cpython/convert.h"
#include "bindings/cpython/stack.h"
#include "bindings/cpython/tensor_slots.h"
#include "bindings/module/entry_points.h"
#include "bindings/viewer/stored.h"
#include "exceptions/report/finding.h"

namespace torchblame::python {
namespace {

using detail::Frames;
using detail::Surveyor;

// A line of the program's, and the moment at which it ran.
struct Site {
  detail::Trace trace = detail::Trace::capture();
  std::uint64_t tick = detail::next_tick();
};

std::uintptr_t number_of(const void* storage) {
  return reinterpret_cast<std::uintptr_t>(storage);
}

const void* storage_at(py::handle number) {
  return reinterpret_cast<const void*>(number.cast<std::uintptr_t>());  // NOLINT(*-no-int-to-ptr)
}

detail::Classes classes_in(py::handle names) {
  detail::Classes classes;
  for (const py::handle name : names) classes.push_back(to_utf8(name));
  return classes;
}

// `read` of each row of an answer.
template <class Read, class... Arguments>
auto ask_for_rows(Read read, const char* question, const Arguments&... arguments) {
  std::vector<decltype(read(py::tuple()))> rows;
  const Gil gil;
  const py::object answer = gil ? ask_python(question, arguments...) : py::object();
  if (!answer || answer.is_none()) return rows;
  for (const py::handle row : answer) rows.push_back(read(py::reinterpret_borrow<py::tuple>(row)));
  return rows;
}

template <class Row>
std::optional<Row> first_of(std::vector<Row> rows) {
  return rows.empty() ? std::nullopt : std::optional(std::move(rows.front()));
}

// Where Python cannot answer, the answer is the one that leads to no finding.
template <class... Stacks>
bool ask_source(const char* question, bool otherwise, Stacks... stacks) {
  const Gil gil;
  if (!gil) return otherwise;
  const py::object answer = ask_python(question, positions_of(stacks)...);
  return answer.is_none() ? otherwise : answer.cast<bool>();
}

detail::Trace trace_of_site(py::handle site) {
  return site.is_none() ? detail::Trace() : site.cast<const Site&>().trace;
}

// The row is a `Found` of _runtime/found.py.
detail::Diagnosis read_finding(const py::tuple& row) {
  detail::FindingFacts facts;
  stored::read(row[0], "finding", facts, stored::From::OwnCode);
  detail::Diagnosis finding =
      detail::start_finding(std::move(facts), detail::lines_of(trace_of_site(row[1])));
  if (!row[2].is_none()) detail::relate_effect(finding, trace_of_site(row[2]));
  if (!row[3].is_none()) {
    finding.blame.stack.clear();
    stored::read(row[3], "place", static_cast<Place&>(finding.blame) = {}, stored::From::OwnCode);
  }
  return finding;
}

py::tuple inference_since(const Site& site, py::handle numbers) {
  std::unordered_set<const void*> storages;
  for (const py::handle number : numbers) storages.insert(storage_at(number));
  const detail::Inference found = detail::inference_since(site.tick, storages);
  std::vector<Site> dropouts;
  for (const detail::Trace& line : found.dropouts) dropouts.push_back({line, 0});
  return py::make_tuple(found.has_run, found.is_validation(), found.is_whole, std::move(dropouts));
}

class PythonProgram final : public detail::Program {
 public:
  bool may_reach(Frames from, Frames to) override {
    return ask_source("may_reach", false, from, to);
  }
  std::optional<bool> tests_value(Frames from, detail::Kinds kinds) override {
    const Gil gil;
    if (!gil) return std::nullopt;
    return ask_python("tests_value", positions_of(from), (kinds & detail::kInfs) != 0)
        .cast<std::optional<bool>>();
  }
  bool may_be_stepped(Frames from) override { return ask_source("may_be_stepped", true, from); }

  bool may_mend_weights() override {
    const Gil gil;
    return !gil || ask_python("may_mend_weights").ptr() != Py_False;
  }

  bool silences(const std::string& code, const std::string& file) override {
    const Gil gil;
    return gil && ask_python("silences", code, from_utf8(file)).ptr() == Py_True;
  }

  std::vector<Hiding> hidden_among(const std::vector<const void*>& storages) override {
    std::vector<std::uintptr_t> numbers;
    std::ranges::transform(storages, std::back_inserter(numbers), number_of);
    return ask_for_rows(
        [](const py::tuple& row) {
          return Hiding{storage_at(row[0]), to_utf8(row[1]), to_utf8(row[2]), to_utf8(row[3]),
                        classes_in(row[4])};
        },
        "hidden_among", numbers);
  }

  std::vector<const void*> optimised_storages() override {
    return ask_for_rows([](const py::tuple& row) { return storage_at(row[0]); },
                        "optimised_storages");
  }

  std::optional<Construction> construction_of(const void* storage) override {
    return first_of(ask_for_rows(
        [](const py::tuple& row) {
          const Site& site = row[0].cast<const Site&>();
          return Construction{site.trace, site.tick, classes_in(row[1])};
        },
        "constructions_of", number_of(storage)));
  }

  std::vector<Replacement> replacements() override {
    return ask_for_rows(
        [](const py::tuple& row) {
          return Replacement{row[0].cast<const Site&>().trace, tensors_in(row[1])};
        },
        "replacements");
  }

  std::optional<Wrapper> wrapper_of(const void* storage) override {
    return first_of(ask_for_rows(
        [](const py::tuple& row) {
          return Wrapper{row[0].cast<std::int64_t>(), classes_in(row[1])};
        },
        "wrappers_of", number_of(storage)));
  }

  std::optional<Replica> replica(std::span<const void* const> storages,
                                 std::size_t most_weights) override {
    std::vector<std::uintptr_t> numbers;
    for (const void* storage : storages) numbers.push_back(number_of(storage));
    return first_of(ask_for_rows(
        [](const py::tuple& row) {
          return Replica{to_utf8(row[0]), row[1].cast<std::array<std::int64_t, 2>>(),
                         tensors_in(row[2])};
        },
        "replicas", numbers, most_weights));
  }

  std::vector<detail::Diagnosis> own_findings(const Occasion& occasion) override {
    std::vector<std::uintptr_t> storages;
    for (const at::Tensor& weight : occasion.weights) {
      if (weight.is_leaf() && weight.grad().defined())
        storages.push_back(number_of(detail::storage_of(weight)));
    }
    const auto samples =
        occasion.batch != nullptr ? occasion.batch->all_indices() : std::vector<std::string>();
    return ask_for_rows(read_finding, "own_findings", occasion.weights.empty(), storages,
                        occasion.stepped_at, samples);
  }
};

}  // namespace

void bind_findings(py::module_& module) {
  detail::set_program(&detail::immortal<PythonProgram>());
  py::class_<Site>(module, "Site", py::module_local())
      .def(py::init<>())
      .def_readonly("tick", &Site::tick)
      .def("line_key", [](const Site& site) { return site.trace.hash_of_lines(); })
      .def("frames", [](const Site& site) { return frames_of(site.trace); })
      .def("place", [](const Site& site) {
        const detail::Stack stack = site.trace.resolve(detail::Naming::LinesOnly);
        return stored::write(detail::own_line_behind(stack).value_or(detail::place_of(stack)));
      });
  module.def("inference_since", inference_since);
  module.def("set_suspicion", [](bool has_any) { detail::program().has_suspicion = has_any; });
  module.def("finding_codes", detail::finding_codes);
  module.def("is_seeking_findings", detail::is_seeking_findings);
  module.def("wrap_tensor_slots", wrap_tensor_slots);
  module.def("look_again",
             [] { detail::survey([](Surveyor& surveyor) { surveyor.look_again(); }); });
  module.def("note_optimizer", [](detail::OptimizerId optimizer) {
    detail::survey([&](Surveyor& surveyor) { surveyor.note_construction(optimizer); });
  });
  module.def("note_schedule", [](detail::OptimizerId optimizer) {
    detail::survey([&](Surveyor& surveyor) { surveyor.note_schedule(optimizer); });
  });
  module.def("note_saving", [](py::handle tensor) {
    if (is_tensor(tensor)) detail::note_saving(to_tensor(tensor));
  });
  module.def("end_saving",
             [](bool has_saved) { without_gil([&] { detail::end_saving(has_saved); }); });
  // For the tests and the benchmark.
  module.def("is_surveying",
             [] { return detail::thread_state().surveying >= detail::Surveying::Weights; });
}

}  // namespace torchblame::python
