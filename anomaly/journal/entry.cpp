#include "anomaly/journal/entry.h"

#include <ATen/SequenceNumber.h>

#include <cmath>

#include "anomaly/autograd/node_trace.h"
#include "anomaly/base/blocks.h"
#include "anomaly/base/thread_state.h"
#include "anomaly/provenance/call_probe.h"

namespace torchblame::detail {
namespace {

WeakView view_of(const at::Tensor& tensor) {
  const auto memory = memory_of(tensor);
  return memory ? WeakView(*memory) : WeakView(tensor);
}

void keep_if_small(Use& use, const at::Tensor& tensor) {
  if (!use.is_plain || !use.view.storage() || use.view.storage_bytes() > kMaxConstantBytes) return;
  const std::byte* data = data_of(*storage_of(tensor));
  use.constant.assign(data, data + use.view.storage_bytes());
  if (!use.is_number || !std::isnan(read_element(use.view.type(), data))) return;
  Origins origins;
  origins[kNaN] = origin_of_nan_number();
  if (origins[kNaN]) use.origins = std::make_shared<Origins>(origins);
}

}  // namespace

Use::Use(const Operand& operand)
    : view(view_of(*operand.tensor)),
      column(operand.column),
      argument(operand.argument),
      access(operand.access) {
  const at::Tensor& tensor = *operand.tensor;
  is_number = tensor.unsafeGetTensorImpl()->is_wrapped_number();
  is_parameter = detail::is_parameter(base_of(tensor)) || detail::is_parameter(tensor);
  if (view.storage().address() == storage_of(tensor) && view.storage())
    viewing = viewing_of(tensor);
  is_plain = view.storage() ? view.storage().address() == storage_of(tensor) && !tensor.is_conj() &&
                                  !tensor.is_neg() && !tensor.is_quantized()
                            : view.numel() == 0 && tensor.layout() == c10::kStrided;
}

std::vector<Use*> Entry::feeding(const Use& result) {
  std::vector<Use*> found;
  for (Use& operand : operands()) {
    const bool is_other_column =
        op->has(kColumns) && operand.column != kNoColumn && operand.column != result.column;
    if (operand.is_floating() && operand.access != Access::Overwrite && !is_other_column &&
        (!operand.is_number || operand.origins)) {
      found.push_back(&operand);
    }
  }
  return found;
}

void Entry::clear() {
  context = {};
  uses.clear();
  arguments.clear();
  node_sequence.reset();
  generator.reset();
  answers.reset();
}

void describe_call(Entry& entry, const Call& call, std::span<const WeakView> unheld) {
  const ThreadState& thread = thread_state();
  entry.op = &call.op;
  entry.purpose = Purpose::Op;
  entry.is_excused = is_ignoring();
  entry.context = current_context();
  entry.is_in_optimizer = thread.is_updating && !entry.context.in_backward;
  if (may_make_loss(call)) entry.node_sequence = at::sequence_number::peek() - 1;
  const bool leaves_host = !call.results.empty() && !call.results[0].tensor->is_cpu();
  for (const WeakView& view : unheld) entry.uses.emplace_back(view);
  for (const Operand& operand : call.operands) {
    Use& use = entry.uses.emplace_back(operand);
    if (operand.access != Access::Read) continue;
    if (operand.tensor->is_cpu() &&
        (leaves_host || use.view.sizes().empty() || call.op.special == Special::Lift))
      keep_if_small(use, *operand.tensor);
    if (auto function = custom_function_of(*operand.tensor))
      use.function = std::make_shared<Context>(std::move(*function));
  }
  entry.operand_count = entry.uses.size();
  for (const Operand& result : call.results) entry.uses.emplace_back(result).is_result = true;
}

}  // namespace torchblame::detail
