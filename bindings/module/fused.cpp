// Inductor's own graphs, as they run outside a call that is kept.

#include "anomaly/nonfinite/deferred/journal.h"
#include "anomaly/nonfinite/marks.h"
#include "anomaly/observer/observer.h"
#include "bindings/cpython/convert.h"
#include "bindings/module/entry_points.h"

namespace torchblame::python {
namespace {

struct CompiledInputs {
  std::vector<std::pair<std::size_t, at::Tensor>> held;  // Each has 1 if it is written, else 0.
  std::vector<detail::WeakView> unheld;
};

// A backward graph frees its inputs as it goes, so only those that matter are held. CUDA graphs
// demand that the same ones die in each step.
CompiledInputs inputs_of(const py::object& inputs, const py::object& mutated) {
  const bool holds_all = !torch::autograd::get_current_node();
  CompiledInputs found;
  int index = 0;
  for (const py::handle input : inputs) {
    const bool is_written = mutated.contains(index++);
    if (!is_tensor(input)) continue;
    const at::Tensor& tensor = to_tensor(input);
    const bool is_journaled = detail::is_journaled(tensor);
    if (holds_all || is_written ||
        (!is_journaled && detail::may_be_marked(detail::storage_of(tensor)))) {
      found.held.emplace_back(is_written ? 1 : 0, tensor);
    } else if (const auto memory = is_journaled ? detail::memory_of(tensor) : std::nullopt) {
      found.unheld.emplace_back(*memory);
    }
  }
  return found;
}

// Fused kernels run no ops, so a graph of Inductor's that is not kept is observed as one op too.
py::object run_compiled(const py::object& original, const py::object& graph,
                        const py::object& inputs, const py::object& mutated) {
  detail::ThreadState* thread = detail::observing_thread();
  CompiledInputs read;
  if (thread == nullptr ||
      !without_failing("a compiled graph", [&] { read = inputs_of(inputs, mutated); }))
    return original(graph, inputs);
  static const detail::OpInfo& op = detail::pseudo_op(detail::kCompiledGraph);
  detail::Call call(op);
  for (const std::size_t wanted : {0, 1}) {
    for (const auto& [argument, tensor] : read.held) {
      if (argument == wanted) call.add(argument, tensor);
    }
  }
  detail::Observation observation(call, *thread);
  py::object outputs = original(graph, inputs);
  const auto results =
      py::isinstance<py::sequence>(outputs) ? tensors_in(outputs) : std::vector<at::Tensor>();
  for (const at::Tensor& result : results) {
    const auto is_same_storage = [&](const auto& input) {
      return detail::storage_of(input.second) == detail::storage_of(result);
    };
    if (std::ranges::none_of(read.held, is_same_storage)) call.add_result(result);
  }
  observation.finish({}, read.unheld);
  return outputs;
}

}  // namespace

void bind_fused(py::module_& module) {
  module.def("run_compiled", run_compiled);
  module.def("run_unobserved",
             [](const py::object& work, const py::args& args, const py::kwargs& kwargs) {
               const detail::Nested unobserved(detail::thread_state().unobserved_depth);
               return work(*args, **kwargs);
             });
}

}  // namespace torchblame::python
