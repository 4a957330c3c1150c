#include "anomaly/nonfinite/deferred/entry.h"

#include <ATen/SequenceNumber.h>

#include <array>
#include <cmath>

#include "anomaly/base/blocks.h"
#include "anomaly/base/thread_state.h"
#include "anomaly/nonfinite/call_probe.h"
#include "anomaly/record/log.h"
#include "anomaly/record/node_trace.h"
#include "anomaly/record/tensor_writer.h"

namespace torchblame::detail {
namespace {

void keep_bytes(Use& use, const at::Tensor& tensor) {
  if (!use.is_plain || !use.view.storage()) return;
  const std::byte* data = data_of(*storage_of(tensor));
  use.constant.assign(data, data + use.view.storage_bytes());
  if (!use.is_number || !std::isnan(read_element(use.view.type(), data))) return;
  Origins origins;
  origins[kNaN] = origin_of_nan_number();
  if (origins[kNaN]) use.origins = std::make_shared<Origins>(origins);
}

void mark_padding(Entry& entry) {
  for (Use& operand : entry.operands())
    operand.holds_padding = entry.op->reads_padding(operand.argument);
  for (std::size_t i = 0; i < entry.results().size(); ++i)
    entry.results()[i].holds_padding = entry.op->pads(i);
}

// A backward call holds none of its operands, as its graph frees them one by one.
void add_compiled_call(Entry& entry, const CompiledCall& call) {
  entry.compiled = call.shared_from_this();
  if (!call.forward) return;
  const std::vector<const KeptInput*> operands = call.operands();
  entry.uses.reserve(operands.size() + call.result_positions.size());
  for (const KeptInput* operand : operands) {
    Use& use = entry.uses.emplace_back(operand->view);
    use.is_plain = true;
    use.is_parameter = operand->is_parameter;
    use.is_shared = operand->is_shared;
  }
}

std::unique_ptr<Entry> entry_without_uses(const OpRecord& record) {
  auto entry = std::make_unique<Entry>();
  entry->tick = record.tick;
  entry->op = record.op;
  entry->is_excused = record.has(OpRecord::kIsExcused);
  entry->stream = record.detail().stream;
  entry->context = *record.detail().context;
  const RunningNode& running = record.detail().running;
  entry->context.node.trace = Trace::share(running.stack);
  entry->context.node_sequence = running.sequence;
  if (running.name != nullptr) {
    entry->context.node_name = *running.name;
    entry->context.scripted_op = {};
  }
  entry->context.live = record.trace();
  entry->context.tick = record.tick;
  entry->is_in_optimizer = record.has(OpRecord::kIsUpdating) && !entry->context.in_backward;
  return entry;
}

}  // namespace

Use::Use(const Operand& operand)
    : view(weak_view_of(*operand.tensor)),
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
  is_shared = view.storage().refers_to(storage_of(tensor)) && may_be_shared(*storage_of(tensor));
  if (is_shared && view.numel() > 1) digest = digest_of(*storage_of(tensor));
}

Use::Use(const TensorRecord& tensor, WeakStorage storage)
    : view(tensor.has(TensorRecord::kIsFull) ? tensor.weak_view(std::move(storage))
                                             : WeakView({}, 0, tensor.form(), {}, 0, true)),
      column(tensor.column),
      argument(tensor.argument),
      access(tensor.access),
      is_number(tensor.has(TensorRecord::kIsNumber)),
      is_parameter(tensor.has(TensorRecord::kIsLeaf | TensorRecord::kViewsLeaf)),
      is_plain(tensor.has(TensorRecord::kIsFull)),
      is_shared(tensor.has(TensorRecord::kIsShared)),
      constant(tensor.bytes().begin(), tensor.bytes().end()) {
  if (tensor.has(TensorRecord::kViewsTransposed)) viewing = Viewing::Transposed;
  if (tensor.has(TensorRecord::kViewsOtherwise)) viewing = Viewing::Otherwise;
  if (is_shared && is_plain && view.numel() > 1)
    digest = static_cast<std::uint32_t>(tensor.placement().scalar);
}

// On a GPU such memory is mostly a CUDA graph's, whose storages live on while it is used again.
bool Use::is_unchanged() const {
  if (!is_shared || !view.device().is_cpu()) return !is_shared;
  const at::Tensor tensor = digest == 0 ? at::Tensor() : view.lock();
  return !tensor.defined() || digest_of(*storage_of(tensor)) == digest;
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
         (arguments.capacity() * sizeof(ArgumentRecord)) + (generator ? kGeneratorBytes : 0) +
         (compiled ? (compiled->inputs.capacity() * sizeof(KeptInput)) +
                         (compiled->generators.size() * kGeneratorBytes)
                   : 0);
}

std::vector<c10::IValue> Entry::boxed_arguments() const {
  std::vector<c10::IValue> values = detail::boxed_arguments(arguments, op->arguments.size());
  for (const auto& [position, value] : other_arguments) values.at(position) = value;
  return values;
}

std::unique_ptr<Entry> entry_of(Call& call, const Arguments& arguments,
                                std::span<const WeakView> unheld) {
  auto entry = std::make_unique<Entry>();
  entry->arguments.assign(arguments.records.begin(), arguments.records.end());
  entry->other_arguments = arguments.others;
  entry->op = &call.op;
  entry->is_excused = is_ignoring();
  entry->context = current_context(whole_stack_of(call));
  entry->tick = entry->context.tick;
  entry->is_in_optimizer = thread_state().is_updating && !entry->context.in_backward;
  if (may_make_loss(call)) entry->node_sequence = at::sequence_number::peek() - 1;
  entry->uses.reserve(unheld.size() + call.operands.size() + call.results.size());
  for (const WeakView& view : unheld) entry->uses.emplace_back(view);
  if (call.compiled != nullptr) add_compiled_call(*entry, *call.compiled);
  for (const Operand& operand : call.operands) {
    Use& use = entry->uses.emplace_back(operand);
    if (operand.access != Access::Read) continue;
    if (keeps_bytes_of(call, operand)) keep_bytes(use, *operand.tensor);
    if (auto function = custom_function_of(*operand.tensor))
      use.function = make_record<Context>(std::move(*function));
  }
  entry->operand_count = entry->uses.size();
  for (const Operand& result : call.results) entry->uses.emplace_back(result).is_result = true;
  entry->stream = call.stream();
  mark_padding(*entry);
  return entry;
}

std::unique_ptr<Entry> entry_of(const OpRecord& record, StorageIdentities& storages) {
  std::unique_ptr<Entry> entry = entry_without_uses(record);
  entry->arguments.assign(record.arguments().begin(), record.arguments().end());
  entry->uses.reserve(std::ranges::distance(record.tensors()));
  bool reads_graph = false;
  for (const TensorRecord& tensor : record.tensors()) {
    // A number is not pinned, as its bytes are all that is needed of it.
    Use& use = entry->uses.emplace_back(tensor, tensor.has(TensorRecord::kIsNumber)
                                                    ? refer_to_dead(tensor.storage, &kStorageTraits)
                                                    : storages.obtain(tensor.storage, record.tick));
    use.is_result = record.is_result(tensor);
    entry->operand_count += use.is_result ? 0 : 1;
    reads_graph |= !use.is_result && tensor.has(TensorRecord::kRequiresGrad);
  }
  if (reads_graph && record.has(OpRecord::kHasGradMode) && !record.results().empty() &&
      record.results().front().numel() == 1)
    entry->node_sequence = record.detail().node_sequence;
  mark_padding(*entry);
  return entry;
}

std::unique_ptr<Entry> entry_of(const OpRecord& record, const TensorRecord& living) {
  std::unique_ptr<Entry> entry = entry_without_uses(record);
  entry->uses.emplace_back(living, refer_to(living.storage, &kStorageTraits)).is_result =
      record.is_result(living);
  entry->operand_count = record.is_result(living) ? 0 : 1;
  entry->uses[0].holds_padding = record.is_result(living)
                                     ? record.op->pads(&living == &record.results().front() ? 0 : 1)
                                     : record.op->reads_padding(living.argument);
  return entry;
}

}  // namespace torchblame::detail
