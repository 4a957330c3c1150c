#include "anomaly/graph/outline.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/_unsafe_view.h>

#include <algorithm>
#include <vector>

#include "anomaly/graph/survey.h"
#include "anomaly/record/second_run.h"

namespace torchblame::detail {
namespace {

// The twin of a weight must not be a leaf, or the survey would take it for a weight of its own.
at::Tensor twin_of(const at::Tensor& tensor) {
  const Nested unobserved(thread_state().unobserved_depth);
  at::Tensor twin =
      at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
  return tensor.requires_grad() ? at::_unsafe_view(twin.requires_grad_(), tensor.sizes()) : twin;
}

// Only the survey is told of this copy, so that no report follows a real tensor into an outline.
void survey_copy(const at::Tensor& from, const at::Tensor& to, const Trace& stack) {
  static const OpInfo& op = pseudo_op("aten::clone");
  Call call(op);
  call.stack = stack;
  call.add(0, from);
  call.add_result(to);
  log_and_survey(call, thread_state(), {.is_forward = false});
}

}  // namespace

void survey_outline(const CompiledCall& call, std::span<const c10::IValue> inputs,
                    std::span<const at::Tensor> outputs, const Node* node) {
  KeptGraph& graph = *call.graph;
  if (!graph.has_outline) return;
  const SecondRun second(call.context, call.context, {}, {}, true);
  const c10::AutoGradMode with_graph(true);
  std::vector<c10::IValue> twins(inputs.begin(), inputs.end());
  for (c10::IValue& input : twins) {
    if (!input.isTensor()) continue;
    const at::Tensor real = input.toTensor();
    // Python's floats come as tensors, whose values the graph reads.
    const bool is_number = real.dim() == 0 && real.is_cpu() && !real.requires_grad() &&
                           real.scalar_type() == c10::kDouble;
    input = is_number ? real.variable_data().clone() : twin_of(real);
    if (!is_number) survey_copy(real, input.toTensor(), call.context.live);
  }
  const KeptGraph::Results results = graph.run(call, twins, RunAs::Outline);
  if (results.failure || results.tensors.size() < outputs.size()) {
    // The ops that have run lead nowhere, which would look like a fault.
    graph.has_outline = false;
    return drop_surveyed_pass();
  }
  if (thread_state().surveying != Surveying::Ops) return;
  Graph& values = thread_survey().graph;
  Graph::Outline outline;
  for (const c10::IValue& twin : twins) {
    if (twin.isTensor())
      outline.inputs.push_back(values.value_of(twin.toTensor(), call.context.live));
  }
  for (const std::size_t position : call.result_positions) {
    if (position < outputs.size() && results.tensors[position].defined())
      survey_copy(results.tensors[position], outputs[position], call.context.live);
  }
  if (thread_state().surveying != Surveying::Ops || node == nullptr ||
      outline.inputs.size() != node->num_outputs())
    return;
  for (const at::Tensor& result : results.tensors) {
    if (result.defined()) outline.outputs.push_back(values.value_of(result, call.context.live));
  }
  values.add_outline(node->sequence_nr(), std::move(outline));
}

at::Tensor outline_of_array(const at::Tensor& tensor) {
  static const OpInfo& op = pseudo_op(kNumPyCall);
  at::Tensor array = twin_of(tensor);
  Call call(op);
  call.add(0, tensor);
  call.add_result(array);
  log_and_survey(call, thread_state(), {.is_forward = false});
  return array;
}

}  // namespace torchblame::detail
