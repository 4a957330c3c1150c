// Where the patches to torch hand over: backward, optimizers and loss scaling.

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/variable.h>

#include <utility>

#include "anomaly/alarms/loss_scaling.h"
#include "anomaly/alarms/replays.h"
#include "anomaly/base/shield.h"
#include "anomaly/nonfinite/weight_sizes.h"
#include "anomaly/record/log.h"
#include "anomaly/record/process_growth.h"
#include "anomaly/session/backward.h"
#include "anomaly/session/optimizer_step.h"
#include "bindings/cpython/convert.h"
#include "bindings/module/entry_points.h"

namespace torchblame::python {
namespace {

// A tensor's edge, or that of a `GradientEdge`. Anything else is left for torch to refuse.
detail::Edge edge_of(py::handle object) {
  if (is_tensor(object)) return torch::autograd::impl::gradient_edge(to_tensor(object));
  if (!py::isinstance<py::tuple>(object) || py::len(object) == 0) return {};
  return {to_node(py::reinterpret_borrow<py::tuple>(object)[0]), 0};
}

// The arguments of `run_backward` are tensors, grad_tensors, keep_graph, create_graph, inputs,
// allow_unreachable and accumulate_grad.
detail::BackwardRequest request_of(const py::args& args, const py::kwargs& kwargs) {
  const auto argument = [&](std::size_t position, const char* name) -> py::object {
    if (position < args.size()) return args[position];
    return kwargs.contains(name) ? py::object(kwargs[name]) : py::none();
  };
  const auto edges = [](const py::object& objects) {
    std::vector<detail::Edge> result;
    if (!py::isinstance<py::tuple>(objects)) return result;
    for (const py::handle object : objects) result.push_back(edge_of(object));
    return result;
  };
  const auto tensors = [](const py::object& objects) {
    return py::isinstance<py::tuple>(objects) ? tensors_in(objects) : std::vector<at::Tensor>();
  };
  const py::object outputs = argument(0, "tensors");
  const py::object inputs = argument(4, "inputs");
  return {.roots = edges(outputs),
          .wanted = edges(inputs),
          .outputs = tensors(outputs),
          .inputs = tensors(inputs),
          .keep_graph = py::bool_(argument(2, "keep_graph")),
          .accumulates = py::bool_(argument(6, "accumulate_grad"))};
}

// The compiler runs backward on tensors without data, and handles its own errors.
bool is_being_traced(const detail::BackwardRequest& request) {
  return std::ranges::any_of(request.outputs, [](const at::Tensor& output) {
    return output.key_set().has(c10::DispatchKey::Python) &&
           c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::FAKE);
  });
}

// Not written in Python, so that it adds no frame to the program's tracebacks.
py::object run_backward(const py::object& original, const py::args& args,
                        const py::kwargs& kwargs) {
  if ((!detail::is_tracing_nodes() && !detail::has_own_policy()) ||
      detail::thread_state().second_run != nullptr)
    return original(*args, **kwargs);
  detail::BackwardRequest request;
  if (!without_failing("backward", [&] { request = request_of(args, kwargs); }) ||
      is_being_traced(request))
    return original(*args, **kwargs);
  detail::BackwardCall call(std::move(request));
  without_gil([&] { call.enter(); });
  py::object results;
  try {
    results = original(*args, **kwargs);
  } catch (const py::error_already_set& error) {
    ask_python("annotate_backward", error.value(),
               error.trace() ? py::object(error.trace()) : py::none(), py::capsule(&call));
    throw;
  }
  const std::vector<at::Tensor> gradients = tensors_in(results);
  without_gil([&] { call.leave(gradients); });
  if (!detail::BackwardCall::is_any_running()) detail::look_for_growth(detail::Lull::BetweenSteps);
  return results;
}

// The result is NaN for a rate that is no plain number.
double rate_of(py::handle group) {
  PyObject* rate = PyDict_Check(group.ptr()) ? PyDict_GetItemString(group.ptr(), "lr") : nullptr;
  if (rate != nullptr && PyFloat_Check(rate)) return PyFloat_AS_DOUBLE(rate);
  int overflows = 0;
  return rate != nullptr && PyLong_CheckExact(rate)
             ? static_cast<double>(PyLong_AsLongAndOverflow(rate, &overflows))
             : std::numeric_limits<double>::quiet_NaN();
}

using detail::GroupEnd;

// A wrapper's groups may hold anything. An iterator is left alone, as reading would use it up.
struct Groups {
  explicit Groups(py::handle groups) {
    if (!detail::is_scanning_ops() && !detail::has_own_policy()) return;
    without_failing("an optimizer", [&] {
      if (!py::isinstance<py::sequence>(groups)) return;
      for (const py::handle group : groups) {
        const py::object weights =
            group.contains("params") ? py::object(group["params"]) : py::none();
        if (PyIter_Check(weights.ptr()) != 0) continue;
        std::ranges::move(tensors_in(weights), std::back_inserter(parameters));
        ends.push_back({parameters.size(), rate_of(group)});
      }
    });
  }

  std::vector<at::Tensor> parameters;
  std::vector<GroupEnd> ends;
};

template <class Work>
void around_step(const Work& work) {
  without_gil([&] { detail::shielded("an optimizer", work); });
}

// This is not written in Python, so that the closure's caller is still the optimizer.
py::object run_closure(const py::object& closure, detail::OptimizerId optimizer, py::handle groups,
                       int kind, const py::args& args, const py::kwargs& kwargs) {
  py::object loss = closure(*args, **kwargs);
  const Groups read(groups);
  around_step([&] {
    detail::after_closure({optimizer, read.parameters, read.ends},
                          static_cast<detail::OptimizerKind>(kind));
  });
  return loss;
}

void before_optimizer_step(detail::OptimizerId optimizer, py::handle groups, int kind,
                           bool has_closure) {
  const Groups read(groups);
  around_step([&] {
    std::size_t first = 0;
    for (const auto [end, rate] : read.ends) {
      detail::note_rate(std::span(read.parameters).subspan(first, end - first), rate);
      first = end;
    }
    detail::before_optimizer_step({optimizer, read.parameters, read.ends},
                                  static_cast<detail::OptimizerKind>(kind), has_closure);
  });
}

void after_optimizer_step(py::handle groups, int kind) {
  const Groups read(detail::needs_weights_after_step() ? groups : py::none());
  around_step([&] {
    detail::after_optimizer_step(read.parameters, static_cast<detail::OptimizerKind>(kind));
  });
  detail::look_for_growth(detail::Lull::BetweenSteps);
}

void note_scaled_losses(py::handle outputs, py::handle scaled, py::handle scale) {
  if (!detail::active_policy()) return;
  const std::vector<at::Tensor> losses = tensors_within(outputs);
  const std::vector<at::Tensor> products = tensors_within(scaled);
  for (std::size_t i = 0; i < std::min(losses.size(), products.size()); ++i) {
    if (!losses[i].is_same(products[i]))
      detail::note_scaled_loss(losses[i], products[i], to_tensor(scale));
  }
}

void log_as_made_by(const detail::OpInfo& op, py::handle tensors) {
  for (const at::Tensor& tensor : tensors_in(tensors))
    detail::log_source(op, tensor, detail::Act::Makes);
}

}  // namespace

void bind_training(py::module_& module) {
  module.def("run_backward", run_backward);
  module.def("run_closure", run_closure);
  module.def("before_optimizer_step", before_optimizer_step);
  module.def("after_optimizer_step", after_optimizer_step);
  module.def("after_replay", [] {
    detail::note_replay();
    const auto policy = detail::active_policy();
    if (!policy) return;
    without_gil(
        [&] { detail::shielded("a CUDA graph", [&] { detail::deliver_from_replays(*policy); }); });
  });
  module.def("note_loaded_state", [](py::handle tensors) {
    log_as_made_by(detail::pseudo_op("load_state_dict"), tensors);
  });
  module.def("note_unwritten", [](py::handle tensors) {
    log_as_made_by(detail::pseudo_op(detail::kToEmptyCall), tensors);
  });
  module.def("note_scaled_losses", note_scaled_losses);
}

}  // namespace torchblame::python
