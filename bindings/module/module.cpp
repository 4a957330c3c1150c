#include <torch/csrc/Exceptions.h>

#include "anomaly/record/node_trace.h"
#include "anomaly/tensors/storages.h"
#include "anomaly/tensors/tensors.h"
#include "bindings/cpython/code_owner.h"
#include "bindings/cpython/convert.h"
#include "bindings/cpython/heap.h"
#include "bindings/cpython/python_frontend.h"
#include "bindings/cpython/report_dict.h"
#include "bindings/cpython/stack.h"
#include "bindings/cpython/task_blocks.h"
#include "bindings/module/entry_points.h"
#include "exceptions/wording/tensor_text.h"
#include "torchblame/errors.h"

namespace torchblame::python {
namespace {

void translate(std::exception_ptr thrown) {  // NOLINT(*-value-param): pybind11's signature
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    set_python_error(error);
  } catch (const c10::Error&) {
    torch::translate_exception_to_python(thrown);
  } catch (const python_error&) {
    torch::translate_exception_to_python(thrown);
  }
}

py::object trace_of(py::handle node) {
  const detail::NodePtr native = to_node(node);
  const auto* metadata = native ? detail::NodeTrace::of(*native) : nullptr;
  if (metadata == nullptr || !metadata->lineage.trace) return py::none();
  Report report;
  detail::point_at(report.blame, metadata->lineage.trace.resolve(detail::Naming::LinesOnly));
  return to_dict(report)["blame"]["stack"];
}

std::uintptr_t storage_id(py::handle tensor) {
  const auto parts = detail::unwrapped(to_tensor(tensor));
  return parts.empty() ? 0 : reinterpret_cast<std::uintptr_t>(detail::storage_of(parts.front()));
}

// A storage that no record refers to counts as dead.
detail::WeakStorage known_storage_at(std::uintptr_t address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it is only a key
  return detail::WeakStorage(detail::id_of(reinterpret_cast<const void*>(address)));
}

// The census of `facts_of` is skipped, so that this touches no device.
py::str tensor_text(py::handle tensor) {
  return from_utf8(detail::tensor_text(detail::facts_of(to_tensor(tensor), "", 0)));
}

py::object non_finite_kinds(py::handle tensor) {
  const auto memory = detail::memory_of(to_tensor(tensor));
  if (!memory || !memory->on_cpu() || !memory->is_floating()) return py::none();
  return py::int_(detail::scan_memory(*memory).kinds);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::register_local_exception_translator(translate);
  module.def("install", [](py::handle answers_module, py::handle module_call) {
    set_answers(answers_module);
    use_python_frames(module_call);
    use_python_frontend();
    use_task_blocks();
    function_base();
  });
  module.def("set_known_folders", set_known_folders);
  module.def("owner_of", [](const py::str& file, const py::str& caller, const py::str& function) {
    return static_cast<int>(owner_of(file.ptr(), caller.ptr(), function.ptr()));
  });
  module.def("role_in_torch", [](py::handle file, py::handle function) {
    return static_cast<int>(detail::role_in_torch(to_utf8(file), to_utf8(function)));
  });
  module.def("shut_down", shut_down);
  module.def("count_own_error", [](py::handle where, py::handle what) {
    detail::count_own_error(to_utf8(where), to_utf8(what));
  });
  module.def("trace_of", trace_of);
  module.def("is_node", [](py::handle object) { return static_cast<bool>(to_node(object)); });
  module.def("current_frames", current_frames);
  module.def("known_modules", known_modules);
  module.def("instances_of", instances_of);
  module.def("variables_of", variables_of);
  module.def("storage_id", storage_id);
  py::class_<detail::WeakStorage>(module, "WeakStorage", py::module_local())
      .def(py::init(&known_storage_at))
      .def("is_alive", [](const detail::WeakStorage& storage) { return is_alive(storage); });
  module.def("tensor_text", tensor_text);

  // For the tests and the benchmark.
  module.def("non_finite_kinds", non_finite_kinds);
  module.def("force_public_walk", force_public_walk);
  module.def("sweep_traces", detail::sweep_traces);
  module.def("live_nodes", detail::NodeTrace::live_count);

  bind_scopes(module);
  bind_guards(module);
  bind_training(module);
  bind_fused(module);
  bind_kept_graphs(module);
  bind_loader(module);
  bind_errors(module);
  bind_findings(module);
  bind_memory(module);
  bind_checks(module);
  bind_process_end(module);
  bind_deaths(module);
  bind_hangs(module);
}

}  // namespace torchblame::python
