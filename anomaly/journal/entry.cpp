#include "anomaly/journal/entry.h"

#include <ATen/SequenceNumber.h>
#include <c10/util/hash.h>

#include <array>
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

// Lists of sizes and strings are mostly those of earlier calls. Entries share them, as a copy for
// each would be a small block on the program's heap.
struct SharedArguments : std::array<c10::IValue, 256> {};

c10::IValue shared(c10::IValue argument) {
  std::size_t hash = 0;
  if (argument.isString()) {
    hash = std::hash<std::string_view>()(argument.toStringView());
  } else if (argument.isIntList()) {
    for (const c10::IValue& each : argument.toListRef())
      hash = c10::hash_combine(hash, static_cast<std::size_t>(each.toInt()));
  } else {
    return argument;
  }
  auto& known = per_thread<SharedArguments>();
  const auto pair = std::span(known).subspan(2 * (hash % (known.size() / 2)), 2);
  for (const c10::IValue& each : pair) {
    if (each.isString() == argument.isString() && each == argument) return each;
  }
  pair[1] = std::exchange(pair[0], argument);
  return argument;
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
  if (view.storage().refers_to(storage_of(tensor))) viewing = viewing_of(tensor);
  is_plain = view.storage() ? view.storage().refers_to(storage_of(tensor)) && !tensor.is_conj() &&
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

std::size_t Entry::bytes() const {
  constexpr std::size_t kGeneratorBytes = 2560;  // One on the CPU has a Mersenne Twister.
  return sizeof(Entry) + (uses.capacity() * sizeof(Use)) +
         (arguments.capacity() * sizeof(c10::IValue)) + (generator ? kGeneratorBytes : 0);
}

void Entry::clear() {
  context = {};
  uses.clear();
  arguments.clear();
  node_sequence.reset();
  generator.reset();
  answers.reset();
}

void describe_call(Entry& entry, const Call& call, std::span<c10::IValue> arguments,
                   std::span<const WeakView> unheld) {
  entry.arguments.reserve(arguments.size());
  for (c10::IValue& argument : arguments) entry.arguments.push_back(shared(std::move(argument)));
  const ThreadState& thread = thread_state();
  entry.op = &call.op;
  entry.purpose = Purpose::Op;
  entry.is_excused = is_ignoring();
  entry.context = current_context();
  entry.is_in_optimizer = thread.is_updating && !entry.context.in_backward;
  if (may_make_loss(call)) entry.node_sequence = at::sequence_number::peek() - 1;
  const bool leaves_host = !call.results.empty() && !call.results[0].tensor->is_cpu();
  entry.uses.reserve(unheld.size() + call.operands.size() + call.results.size());
  for (const WeakView& view : unheld) entry.uses.emplace_back(view);
  for (const Operand& operand : call.operands) {
    Use& use = entry.uses.emplace_back(operand);
    if (operand.access != Access::Read) continue;
    if (operand.tensor->is_cpu() &&
        (leaves_host || use.view.sizes().empty() || call.op.special == Special::Lift))
      keep_if_small(use, *operand.tensor);
    if (auto function = custom_function_of(*operand.tensor))
      use.function = make_record<Context>(std::move(*function));
  }
  entry.operand_count = entry.uses.size();
  for (const Operand& result : call.results) entry.uses.emplace_back(result).is_result = true;
}

}  // namespace torchblame::detail
