#include "anomaly/observer/compiled.h"

#include <ATen/Context.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/ops/equal.h>

#include <algorithm>
#include <utility>

#include "anomaly/graph/outline.h"
#include "anomaly/nonfinite/deferred/deferral.h"
#include "anomaly/nonfinite/deferred/journal.h"
#include "anomaly/nonfinite/deferred/rerun.h"
#include "anomaly/nonfinite/marks.h"
#include "anomaly/record/node_trace.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxCopiedBytes = 4 << 20;
constexpr std::size_t kSmallBytes = 1 << 20;

const OpInfo& compiled_op() {
  static const OpInfo& op = pseudo_op(kCompiledGraph);
  return op;
}

bool is_plain(const at::Tensor& tensor) {
  return kPlainKeys.isSupersetOf(tensor.key_set()) && (tensor.numel() == 0 || memory_of(tensor));
}

std::optional<SecondRunEnd> refusal_for(const KeptGraph& graph,
                                        std::span<const c10::IValue> inputs) {
  if (graph.refusal) return graph.refusal;
  if (inputs.size() != graph.uses.size()) return SecondRunEnd::HasUnusualInput;
  std::size_t copied_bytes = 0;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].isScalar()) continue;
    if (!inputs[i].isTensor() || !is_plain(inputs[i].toTensor()))
      return SecondRunEnd::HasUnusualInput;
    const at::Tensor& tensor = inputs[i].toTensor();
    if (graph.uses[i] != InputUse::Written) continue;
    copied_bytes += tensor.is_cpu() ? tensor.nbytes() : 0;
    if (is_parameter(tensor) || copied_bytes > kMaxCopiedBytes) return SecondRunEnd::Overwrites;
  }
  return std::nullopt;
}

void copy_generators(CompiledCall& call) {
  const auto add = [&](c10::Device device) {
    if (std::ranges::count(call.generators, device, &at::Generator::device) == 0 &&
        (device.is_cpu() || !accelerator().is_capturing(device)))
      call.generators.push_back(copy_of(at::globalContext().defaultGenerator(device)));
  };
  add(c10::kCPU);
  for (const KeptInput& input : call.inputs) add(input.view.device());
}

bool has_drawn(const at::Generator& copy) {
  at::Generator own = at::globalContext().defaultGenerator(copy.device());
  return !at::equal(copy_of(std::move(own)).get_state(), copy.get_state());
}

// On a GPU the judge computes activations again, and CUDA graphs demand that theirs die in time.
void hold_for_backward(KeptInput& input, const at::Tensor& tensor) {
  const bool is_worth_it = is_journaled(tensor)
                               ? !tensor.requires_grad() && (tensor.is_cpu() || !input.is_shared) &&
                                     tensor.storage().nbytes() <= kSmallBytes
                               : !input.is_parameter && !input.before.defined();
  if (is_worth_it) input.held = HeldStorage::within_budget(tensor.storage());
}

bool shares_storage(const at::Tensor& tensor, std::span<const KeptInput> inputs) {
  return std::ranges::any_of(inputs, [&](const KeptInput& input) {
    return input.view.storage().refers_to(storage_of(tensor));
  });
}

void add_results(Call& call, CompiledCall& kept, std::span<const at::Tensor> results) {
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (!results[i].defined() || shares_storage(results[i], kept.inputs)) continue;
    call.add_result(results[i]);
    if (call.results.size() > kept.result_positions.size()) kept.result_positions.push_back(i);
  }
  call.compiled = &kept;
}

}  // namespace

bool has_hooks_for_saving() {
  return at::SavedTensorDefaultHooks::get_hooks(/*ignore_is_tracing=*/true).has_value();
}

std::shared_ptr<CompiledCall> keep_call(std::shared_ptr<KeptGraph> graph,
                                        std::span<const c10::IValue> inputs) {
  auto call = make_record<CompiledCall>();
  call->graph = std::move(graph);
  call->refusal = refusal_for(*call->graph, inputs);
  if (call->refusal) return call;
  call->context = current_context();
  call->inputs.reserve(inputs.size());
  for (const bool wants_written : {false, true}) {
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const InputUse use = call->graph->uses[i];
      if ((use != InputUse::Read) != wants_written) continue;
      if (!inputs[i].isTensor()) {
        call->numbers.emplace_back(i, inputs[i].toScalar());
        continue;
      }
      const at::Tensor& tensor = inputs[i].toTensor();
      KeptInput& input = call->inputs.emplace_back(tensor, i);
      if (use != InputUse::Written || is_journaled(tensor)) continue;
      const Unnoticed unnoticed;
      input.before = tensor.clone();
    }
  }
  if (call->graph->may_draw) copy_generators(*call);
  return call;
}

ForwardObservation::ForwardObservation(CompiledCall& kept, std::span<const c10::IValue> inputs,
                                       ThreadState& thread)
    : kept_(kept), inputs_(inputs), thread_(thread), call_(compiled_op()) {
  call_.stack = kept.context.live;
  for (std::size_t i = 0; i < kept.inputs.size(); ++i)
    call_.add(kept.use_of(i) == InputUse::Read ? 0 : 1, inputs[kept.inputs[i].position].toTensor());
  observation_.emplace(call_, thread);
}

void ForwardObservation::finish(std::span<const at::Tensor> outputs, const Node* node) {
  if (!kept_.graph->has_run.exchange(true) && !accelerator().is_capturing_anywhere()) {
    const Unnoticed unnoticed;
    kept_.graph->may_draw = std::ranges::any_of(kept_.generators, has_drawn);
    if (!kept_.graph->may_draw) kept_.generators.clear();
  }
  for (std::size_t written = 0; written < call_.results.size(); ++written)
    kept_.result_positions.push_back(outputs.size() + written);
  add_results(call_, kept_, outputs);
  const bool may_hold = node != nullptr && !has_hooks_for_saving();
  for (std::size_t i = 0; node != nullptr && i < kept_.inputs.size(); ++i) {
    kept_.inputs[i].follow_writes(*call_.operands[i].tensor);
    if (may_hold) hold_for_backward(kept_.inputs[i], *call_.operands[i].tensor);
  }
  {
    // The op says nothing of where gradients flow, as an output need not depend on each input.
    const c10::AutoGradMode without_graph(false);
    observation_->finish({});
  }
  observation_.reset();
  // The call is the first op to read a loader's batch, unless the program has moved that.
  kept_.context.batch = thread_.batch;
  kept_.has_returned = true;
  if (thread_.surveying == Surveying::Ops && c10::GradMode::is_enabled())
    survey_outline(kept_, inputs_, outputs, node);
}

BackwardObservation::BackwardObservation(std::shared_ptr<const CompiledCall> forward,
                                         std::span<const IncomingGradient> incoming)
    : kept_(make_record<CompiledCall>()) {
  kept_->graph = forward->graph;
  kept_->context = current_context();
  kept_->forward = std::move(forward);
  bool is_deferred = is_cpu_journaled();
  for (const auto& [tensor, output] : incoming) {
    if (!output || !is_plain(tensor)) kept_->refusal = SecondRunEnd::HasUnusualInput;
    if (is_plain(tensor)) kept_->inputs.emplace_back(tensor, output.value_or(0));
  }
  std::size_t bytes = 0;
  std::size_t gradient_bytes = 0;
  const std::vector<const KeptInput*> operands = kept_->operands();
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const KeptInput& operand = *operands[i];
    if (kept_->use_of(i) != InputUse::Statistic && !operand.before.defined() &&
        (kept_->use_of(i) == InputUse::Written || operand.has_been_written()))
      kept_->refusal = SecondRunEnd::Overwrites;
    is_deferred |= operand.view.device().is_cuda();
    (operand.is_parameter ? gradient_bytes : bytes) += operand.view.storage_bytes();
  }
  if (is_deferred) return;
  // The graph frees its inputs as it goes. Those with marks must outlive it in any case.
  const bool holds_all = has_room_to_hold(bytes, gradient_bytes);
  for (const KeptInput* operand : operands) {
    if (!is_alive(operand->view.storage())) continue;
    if ((holds_all && !operand->is_parameter) || may_be_marked(operand->view.region().storage))
      held_.push_back(operand->view.lock());
  }
}

void BackwardObservation::finish(std::span<const at::Tensor> gradients, ThreadState& thread) {
  if (gradients.size() != kept_->graph->uses.size()) kept_->refusal = SecondRunEnd::HasUnusualInput;
  Call call(compiled_op());
  call.stack = kept_->context.live;
  for (const at::Tensor& tensor : held_) call.add(0, tensor);
  Observation observation(call, thread);
  add_results(call, *kept_, gradients);
  if (!call.results.empty()) observation.finish({});
}

}  // namespace torchblame::detail
