// The calls of the graphs that Python has kept as they were compiled, and their second runs.

#include <ATen/EmptyTensor.h>
#include <ATen/SequenceNumber.h>
#include <ATen/core/PhiloxRNGEngine.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "anomaly/graph/outline.h"
#include "anomaly/nonfinite/inside_compiled.h"
#include "anomaly/observer/compiled.h"
#include "anomaly/record/node_trace.h"
#include "bindings/cpython/convert.h"
#include "bindings/cpython/stack.h"
#include "bindings/module/entry_points.h"
#include "bindings/viewer/stored.h"

namespace torchblame::python {
namespace {

using detail::CompiledCall;
using detail::SecondRunEnd;

template <class T>
T read_as(py::handle data) {
  T value{};
  stored::read(data, "a kept graph", value, stored::From::OwnCode);
  return value;
}

// Anything but a tensor or a number stays none, for which the call is refused.
std::vector<c10::IValue> values_of(py::handle objects) {
  std::vector<c10::IValue> values;
  for (const py::handle object : objects) {
    c10::IValue& value = values.emplace_back();
    int overflows = 0;
    if (PyLong_CheckExact(object.ptr())) {
      const std::int64_t number = PyLong_AsLongAndOverflow(object.ptr(), &overflows);
      if (overflows == 0) value = number;
    } else if (PyFloat_CheckExact(object.ptr())) {
      value = PyFloat_AS_DOUBLE(object.ptr());
    } else if (is_tensor(object)) {
      value = to_tensor(object);
    }
  }
  return values;
}

py::list objects_of(std::span<const c10::IValue> values) {
  py::list objects;
  for (const c10::IValue& value : values) {
    if (value.isTensor()) {
      objects.append(from_tensor(value.toTensor()));
    } else {
      objects.append(value.isInt() ? py::cast(value.toInt()) : py::cast(value.toDouble()));
    }
  }
  return objects;
}

// Unlike `tensors_in`, this keeps each tensor at its position.
std::vector<at::Tensor> tensor_for_each(py::handle objects) {
  std::vector<at::Tensor> tensors;
  if (!PyTuple_Check(objects.ptr()) && !PyList_Check(objects.ptr())) return tensors;
  for (const py::handle object : objects)
    tensors.push_back(is_tensor(object) ? to_tensor(object) : at::Tensor());
  return tensors;
}

// The journal may drop the last reference to this on any thread.
class PythonGraph final : public detail::KeptGraph {
 public:
  explicit PythonGraph(const py::object& graph) : graph_(graph.inc_ref()) {
    for (const py::handle use : graph.attr("uses")) uses.push_back(read_as<detail::InputUse>(use));
    refusal = read_as<std::optional<SecondRunEnd>>(graph.attr("refusal"));
    fuses_narrow_values = graph.attr("fuses_narrow_values").cast<bool>();
    has_own_numbers = graph.attr("has_inductors_numbers").cast<bool>();
  }
  ~PythonGraph() override {
    if (const Gil gil; gil) graph_.dec_ref();
  }
  PythonGraph(const PythonGraph&) = delete;
  PythonGraph& operator=(const PythonGraph&) = delete;

  // The result is a list of tensors, or the reason for which there is none, or an exception.
  py::object ask(const CompiledCall& call, std::span<const c10::IValue> inputs,
                 const std::string& how) const {
    py::object backward = py::none();
    if (call.forward) {
      std::vector<std::size_t> outputs;
      for (const detail::KeptInput& gradient : call.inputs) outputs.push_back(gradient.position);
      backward = py::make_tuple(frames_of(call.context.live), outputs);
    }
    py::set storages;  // `inputs` may be copies of these, or may have no values.
    for (const detail::KeptInput& input : call.of_forward().inputs)
      storages.add(reinterpret_cast<std::uintptr_t>(input.view.storage().last_address()));
    return ask_python("run_graph", graph_, objects_of(inputs), storages,
                      frames_of(call.of_forward().context.live), how, backward);
  }

  Results run(const CompiledCall& call, std::span<const c10::IValue> inputs,
              detail::RunAs how) const override {
    const Gil gil;
    if (!gil) return {.failure = SecondRunEnd::Failed};
    const py::object answer = ask(call, inputs, detail::enum_name(how));
    if (py::isinstance<py::list>(answer)) return {tensor_for_each(answer)};
    return {.failure = py::isinstance<py::str>(answer) ? read_as<SecondRunEnd>(answer)
                                                       : SecondRunEnd::Failed};
  }

  // Gives `error` the report of what the same call raises op by op.
  void explain(const CompiledCall& call, py::handle error) {
    constexpr int kMaxExplainedErrors = 16;  // A program may catch the same one in every step.
    if (!py::bool_(ask_python("may_recur", error)) || ++explained_errors_ > kMaxExplainedErrors)
      return;
    py::object second = py::none();
    const bool is_stopped =
        detail::with_second_run(call, detail::living_operands(call), [&](auto inputs) {
          second = ask(call, inputs, "until_error");
        }).has_value();
    if (is_stopped) return;
    if (!call.forward) {
      ask_python("annotate_compiled", error, second);
    } else if (py::bool_(ask_python("is_same_fault", error, second))) {
      detail::adopt_failure_of_second_run();  // The report is made as the error leaves `backward`.
    }
  }

 private:
  py::handle graph_;
  int explained_errors_ = 0;
};

using GraphPtr = std::shared_ptr<PythonGraph>;

// This hangs on the node of a call until its backward has run.
struct AwaitedBackward {
  std::shared_ptr<const CompiledCall> forward;
  std::vector<std::optional<std::size_t>> outputs;  // Each gradient comes for this output.
  bool has_hooks = false;
};

constexpr const char* kAwaited = "_torchblame_call";

// The compiler also calls a graph on tensors without data, as it cuts one at DDP's buckets.
bool is_being_traced() {
  return c10::impl::TorchDispatchModeTLS::stack_len() > 0;
}

// The result is the node that the call has made, or null.
detail::NodePtr await_backward(AwaitedBackward awaited, std::span<const c10::IValue> inputs,
                               std::span<const at::Tensor> outputs, std::uint64_t first_sequence) {
  py::object node = py::none();
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const auto is_it = [&](const c10::IValue& input) {
      return input.isTensor() && input.toTensor().is_same(outputs[i]);
    };
    if (!outputs[i].defined() || !outputs[i].requires_grad() || std::ranges::any_of(inputs, is_it))
      continue;
    // An output may be a view that was made again, of a tensor that the node has returned.
    for (const at::TensorBase& made : {at::TensorBase(outputs[i]), detail::base_of(outputs[i])}) {
      const detail::NodePtr& maker = made.grad_fn();
      if (!maker || maker->sequence_nr() < first_sequence || !detail::is_custom_function(*maker))
        continue;
      node = from_node(maker);
      awaited.outputs.resize(maker->num_inputs());
      if (made.is_same(outputs[i])) awaited.outputs.at(made.output_nr()) = i;
    }
  }
  if (node.is_none() || !py::bool_(ask_python("watch_backward", node))) return {};
  node.attr(kAwaited) = py::cast(std::move(awaited));
  return to_node(node);
}

py::object run_kept(const GraphPtr& graph, const py::object& compiled, const py::tuple& args) {
  detail::ThreadState* thread = detail::observing_thread();
  std::vector<c10::IValue> inputs;
  std::shared_ptr<CompiledCall> call;
  if (thread == nullptr || !detail::is_scanning_ops() || is_being_traced() ||
      !without_failing("a compiled graph", [&] {
        inputs = values_of(args);
        call = detail::keep_call(graph, inputs);
      }))
    return compiled(*args);
  const detail::Replaced remark(thread->second_run_end, call->refusal);
  std::optional<detail::ForwardObservation> observation;
  if (!call->refusal) observation.emplace(*call, inputs, *thread);
  const std::uint64_t first_sequence = at::sequence_number::peek();
  py::object results;
  try {
    results = compiled(*args);
  } catch (const py::error_already_set& error) {
    observation.reset();
    without_failing("a compiled graph", [&] { graph->explain(*call, error.value()); });
    throw;
  }
  without_failing("a compiled graph", [&] {
    const std::vector<at::Tensor> outputs = tensor_for_each(results);
    const detail::NodePtr node =
        await_backward({call, {}, detail::has_hooks_for_saving()}, inputs, outputs, first_sequence);
    if (observation) observation->finish(outputs, node.get());
  });
  return results;
}

// torch hands the gradients over in one list from 2.13 on, which the graph empties.
std::vector<detail::IncomingGradient> incoming_of(const AwaitedBackward& awaited,
                                                  const py::args& args) {
  const bool is_boxed = args.size() == 1 && PyList_Check(py::object(args[0]).ptr());
  std::vector<detail::IncomingGradient> incoming;
  std::size_t index = 0;
  for (at::Tensor& tensor : tensor_for_each(is_boxed ? py::object(args[0]) : py::object(args))) {
    if (tensor.defined())
      incoming.push_back({std::move(tensor),
                          index < awaited.outputs.size() ? awaited.outputs[index] : std::nullopt});
    ++index;
  }
  return incoming;
}

py::object run_kept_backward(const py::object& original, const py::object& node,
                             const py::args& args) {
  const py::object found = py::getattr(node, kAwaited, py::none());
  if (found.is_none()) return original(node, *args);
  if (!torch::autograd::get_current_graph_task_keep_graph()) py::delattr(node, kAwaited);
  const auto& awaited = found.cast<const AwaitedBackward&>();
  const detail::Replaced remark(detail::thread_state().second_run_end, awaited.forward->refusal);
  detail::ThreadState* thread = detail::observing_thread();
  std::optional<detail::BackwardObservation> observation;
  if (thread == nullptr || !detail::is_scanning_ops() || awaited.forward->refusal ||
      !without_failing("a compiled graph",
                       [&] { observation.emplace(awaited.forward, incoming_of(awaited, args)); }))
    return original(node, *args);
  py::object gradients;
  try {
    // A checkpoint's hook runs the program's own code again in there, which must be seen.
    std::optional<detail::Nested> unobserved;
    if (!awaited.has_hooks) unobserved.emplace(thread->unobserved_depth);
    gradients = original(node, *args);
  } catch (const py::error_already_set& error) {
    const detail::CompiledCall& call = observation->call();
    without_failing("a compiled graph",
                    [&] { static_cast<PythonGraph&>(*call.graph).explain(call, error.value()); });
    throw;
  }
  without_failing("a compiled graph",
                  [&] { observation->finish(tensor_for_each(gradients), *thread); });
  return gradients;
}

void explain_tracing_error(const GraphPtr& graph, const py::list& inputs, py::handle error) {
  if (detail::observing_thread() != nullptr)
    graph->explain(*detail::keep_call(graph, values_of(inputs)), error);
}

// Inductor's kernels for the CPU start a generator for each element, at that element's index.
py::object inductor_numbers(std::int64_t seed, std::int64_t count, bool is_normal) {
  const at::Tensor numbers = at::detail::empty_cpu({count}, c10::kFloat);
  const std::span values(numbers.mutable_data_ptr<float>(), static_cast<std::size_t>(count));
  for (std::size_t i = 0; i < values.size(); ++i) {
    constexpr float kScale = 4.6566127342e-10F;
    constexpr std::uint32_t kRounds = 10;
    at::Philox4_32 engine(static_cast<std::uint32_t>(seed), 0, static_cast<std::uint32_t>(i));
    values[i] =
        is_normal ? engine.randn(kRounds) : static_cast<float>(engine() & 0x7FFFFFFF) * kScale;
  }
  return from_tensor(numbers);
}

}  // namespace

void bind_kept_graphs(py::module_& module) {
  py::class_<PythonGraph, GraphPtr>(module, "KeptGraph", py::module_local())
      .def(py::init<const py::object&>())
      .def("call", run_kept)
      .def("explain", explain_tracing_error);
  const py::class_<AwaitedBackward> awaited(module, "AwaitedBackward", py::module_local());
  module.def("run_kept_backward", run_kept_backward);
  module.def("call_from", call_from);
  module.def("outline_of_array", [](py::handle tensor) {
    return from_tensor(detail::outline_of_array(to_tensor(tensor)));
  });
  module.def("inductor_numbers", inductor_numbers);
}

}  // namespace torchblame::python
