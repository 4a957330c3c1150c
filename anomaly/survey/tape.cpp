#include "anomaly/survey/tape.h"

#include <ATen/SequenceNumber.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "anomaly/autograd/node_trace.h"
#include "anomaly/base/thread_state.h"

namespace torchblame::detail {
namespace {

Form form_of(const at::Tensor& tensor) {
  Glimpse glimpse;
  glimpse.take(tensor);
  return glimpse.form;
}

double first_number_of(const at::Tensor& tensor) {
  const auto memory = memory_of(tensor);
  return memory && memory->on_cpu() ? element_at(*memory, 0) : Value().number;
}

// `zeros_like` and its kin take only a shape or a dtype from their operand.
bool reads_values(const OpInfo& op) {
  return op.special != Special::Lift && !op.stem.ends_with("_like") && !op.stem.starts_with("new_");
}

// Below autograd, torch hands an op a plain copy of a conjugated or negated view.
bool resolves_lazy_sign(const Call& call) {
  return !call.operands.empty() &&
         (call.operands[0].tensor->is_conj() || call.operands[0].tensor->is_neg()) &&
         call.op.stem == "clone";
}

void give_graph_or_cut(Value& value) {
  if (std::ranges::none_of(value.inputs, &Value::has_graph)) return;
  if (value.op->special == Special::Detach) {
    value.cut = CutKind::Detach;
  } else if (!c10::GradMode::is_enabled()) {
    value.cut = CutKind::NoGrad;
    value.is_under_grad = thread_state().was_grad_on_at_node;
  } else if (encoding_of(value.form.type) == nullptr) {
    value.cut = CutKind::Discrete;
  } else {
    value.has_graph = true;
    value.node = at::sequence_number::peek() - 1;
  }
}

}  // namespace

// Most values have a list of inputs or an entry among the views, and each slot has its links.
std::size_t Tape::bytes() const {
  constexpr std::size_t kLinkBytes = 48;
  return (values_.size() * (sizeof(Value) + kLinkBytes)) +
         (slots_.size() * (sizeof(Slot) + sizeof(KnownStorage) + kLinkBytes));
}

Value& Tape::add(Source source, const at::Tensor& tensor) {
  Value& value = values_.emplace_back(Value{.id = next_id(), .source = source});
  value.taped_in = first_id_of_pass_;
  if (!tensor.defined()) return value;
  value.form = form_of(tensor);
  value.numel = value.form.rank == 0 ? (is_scalar(tensor) ? 1 : 0) : tensor.numel();
  return value;
}

Value& Tape::derive(Source source, const at::Tensor& tensor, Value* input) {
  Value& value = add(source, tensor);
  if (input != nullptr) value.inputs.push_back(input);
  value.views_vector = tensor.is_view() && base_of(tensor).dim() == 1;
  return value;
}

Tape::Slot* Tape::slot_of(const at::Tensor& tensor) {
  WeakStorage storage = weak_storage_of(tensor);
  if (!storage) return nullptr;
  Slot& slot = slots_[storage.id()];
  slot.storage = std::move(storage);
  return &slot;
}

Value* Tape::recorded(Slot& slot, const at::Tensor& tensor) {
  const Form form = form_of(tensor);
  const auto view = slot.views.find(tensor.unsafeGetTensorImpl());
  if (view != slot.views.end() && view->second->form == form) return view->second;
  if (slot.writer == nullptr || slot.writer->form == form) return slot.writer;
  Value& reshaped = derive(Source::View, tensor, slot.writer);
  reshaped.has_graph = slot.writer->has_graph;
  return slot.views[tensor.unsafeGetTensorImpl()] = &reshaped;
}

Value* Tape::value_of(const at::Tensor& tensor) {
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    Value& number = add(Source::Number, tensor);
    number.number = first_number_of(tensor);
    return &number;
  }
  Slot* slot = slot_of(tensor);
  Value* known = slot == nullptr ? nullptr : recorded(*slot, tensor);
  const bool had_graph = known != nullptr && known->has_graph;
  Value* value = nullptr;
  if (is_parameter(tensor)) {
    if (known != nullptr && known->source == Source::Leaf) return known;
    // A leaf over values that have a graph was made from their `.data`.
    if (had_graph) {
      known = &derive(Source::View, tensor, known);
      known->cut = CutKind::Data;
      known->trace = Trace::capture();
    }
    value = &derive(Source::Leaf, tensor, known);
    value->has_graph = true;
    value->weight = weights_.obtain(tensor);
  } else if (!had_graph && node_behind(tensor) != nullptr) {
    value = &derive(Source::Function, tensor, known);
    value->has_graph = true;
  } else if (known == nullptr) {
    value = &derive(tensor.requires_grad() ? Source::Function : Source::Unknown, tensor, nullptr);
    value->has_graph = tensor.requires_grad();
  } else if (had_graph && !tensor.requires_grad() && known == slot->writer &&
             slot->written == tensor.unsafeGetTensorImpl()) {
    if (slot->stands_in) return known;
    // Its op has no derivative, or the program has said `detach_`.
    value = &derive(Source::Unknown, tensor, nullptr);
  } else if (had_graph && !tensor.requires_grad()) {
    value = &derive(Source::View, tensor, known);
    value->cut = CutKind::Data;
    value->trace = Trace::capture();
  } else {
    return known;
  }
  if (slot == nullptr) return value;
  if (slot->writer == nullptr || (value->has_graph && !slot->writer->has_graph))
    slot->writer = value;
  return slot->views[tensor.unsafeGetTensorImpl()] = value;
}

void Tape::add_result(const Call& call, const Operand& result, const Trace& trace) {
  const at::Tensor& tensor = *result.tensor;
  const bool is_write = result.access != Access::Read;
  // A weight that is updated is still that weight, and a running statistic is not this pass's work.
  if (is_write && ((tensor.requires_grad() && !c10::GradMode::is_enabled()) ||
                   call.op.special == Special::BatchNorm || call.op.changes_only_view))
    return;
  Value::Inputs inputs;
  if (reads_values(call.op)) {
    for (const Operand* operand : call.feeding(&result))
      inputs.push_back(value_of(*operand->tensor));
  }
  if (const auto other = call.number("other")) {
    inputs.push_back(&add(Source::Number, {}));
    inputs.back()->number = *other;
  }
  Slot* slot = slot_of(tensor);
  if (slot == nullptr) return;
  Value* const previous = slot->writer;
  if (is_write && previous != nullptr && previous->source == Source::Leaf &&
      previous->inputs.empty())
    return;
  const bool writes_part =
      is_write && previous != nullptr && tensor.is_view() && previous->numel != tensor.numel();

  Value& value = add(call.op.special == Special::Lift ? Source::Lift : Source::Op, tensor);
  value.op = &call.op;
  value.trace = trace;
  value.inputs = std::move(inputs);
  if (value.source == Source::Lift || value.numel == 1) value.number = first_number_of(tensor);
  value.dim = static_cast<int>(call.number("dim").value_or(0));
  give_graph_or_cut(value);
  if (call.op.special == Special::Detach) {
    slot->views[tensor.unsafeGetTensorImpl()] = &value;
    return;
  }
  slot->views.clear();
  slot->writer = &value;
  slot->written = tensor.unsafeGetTensorImpl();
  slot->stands_in = resolves_lazy_sign(call);
  if (!writes_part) return;
  // The storage now holds this part beside what it held before, as if they had been joined.
  static const OpInfo& join = pseudo_op("aten::cat");
  Value& whole = add(Source::Op, at::Tensor(base_of(tensor)));
  whole.op = &join;
  whole.trace = trace;
  whole.inputs = {previous, &value};
  whole.has_graph = previous->has_graph || value.has_graph;
  slot->writer = &whole;
  slot->views[tensor.unsafeGetTensorImpl()] = &value;
}

void Tape::add_call(const Call& call) {
  if (call.op.special == Special::Item) {
    add_exit(*call.operands[0].tensor, FindingForm::Item, call.item);
    return;
  }
  const Trace trace = Trace::capture();
  for (const Operand& result : call.results) add_result(call, result, trace);
}

void Tape::add_views(const OpInfo& op, const at::Tensor& base, std::span<const at::Tensor> views) {
  Value* input = value_of(base);
  Slot* slot = slot_of(base);
  if (slot == nullptr) return;
  const Trace trace = Trace::capture();
  for (const at::Tensor& view : views) {
    Value& value = add(Source::View, view);
    value.op = &op;
    value.trace = trace;
    value.inputs = {input};
    value.views_vector = input->form.rank == 1;
    give_graph_or_cut(value);
    slot->views[view.unsafeGetTensorImpl()] = &value;
  }
}

void Tape::add_gradient(const at::Tensor& gradient, std::span<Value* const> outputs,
                        const Trace& call) {
  Slot* slot = slot_of(gradient);
  if (slot == nullptr || outputs.empty() || !outputs[0]->has_graph) return;
  Value& value = derive(Source::Op, gradient, outputs[0]);
  value.cut = CutKind::Gradient;
  value.trace = call;
  slot->views.clear();
  slot->writer = &value;
}

void Tape::add_exit(const at::Tensor& tensor, FindingForm way, double number) {
  Value* input = value_of(tensor);
  if (input->source == Source::Unknown || input->source == Source::Lift) return;
  Value& exit = derive(Source::Exit, tensor, input);
  exit.exit = way;
  exit.number = number;
  exit.trace = Trace::capture();
  if (input->has_graph) exit.cut = CutKind::Item;
  exits_.push_back(&exit);
}

Value* Tape::value_with_node(std::uint64_t sequence) {
  const auto found = std::find_if(values_.rbegin(), values_.rend(), [&](const Value& each) {
    return each.has_graph && each.op != nullptr && each.node == sequence;
  });
  return found == values_.rend() ? nullptr : &*found;
}

const Value* Tape::find(std::uint64_t id) const {
  return id >= first_id_ && id < next_id() ? &values_[id - first_id_] : nullptr;
}

std::vector<Value*> Tape::differentiate(std::span<Value* const> roots) {
  std::vector<Value*> graph;
  each_behind(roots, [&](Value& value) {
    if (!value.has_graph) return false;
    if (value.differentiated_in == 0) value.differentiated_in = first_id_of_pass_;
    graph.push_back(&value);
    return value.source != Source::Leaf && value.source != Source::Function;
  });
  return graph;
}

void Tape::clear() {
  first_id_ = next_id();
  values_.clear();
  exits_.clear();
  slots_.clear();
}

}  // namespace torchblame::detail
