#include "anomaly/graph/graph.h"

#include <algorithm>

#include "anomaly/record/arguments.h"
#include "anomaly/record/log.h"
#include "anomaly/record/tensor_writer.h"

namespace torchblame::detail {

// An operand or a number that goes into an op.
struct Graph::Feed {
  Value* value;
  const TensorRecord* tensor;  // This is null for a number among the arguments.
  const Value* latest;

  std::int32_t column() const { return tensor == nullptr ? kNoColumn : tensor->column; }
};

namespace {

void give_graph_or_cut(Value& value, const OpRecord& record) {
  if (std::ranges::none_of(value.inputs, &Value::has_graph)) return;
  if (value.is(Special::Detach)) {
    value.cut = CutKind::Detach;
  } else if (!record.has(OpRecord::kHasGradMode)) {
    value.cut = CutKind::NoGrad;
    value.is_under_grad = record.has(OpRecord::kHadGradModeAtNode);
  } else if (encoding_of(value.form.type) == nullptr) {
    value.cut = CutKind::Discrete;
  } else {
    value.has_graph = true;
    if (record.has(OpRecord::kIsFull)) value.node = record.detail().node_sequence;
  }
}

// A weight that is updated is still that weight, and a running statistic is not this pass's work.
bool keeps_its_value(const OpRecord& record, const TensorRecord& target, const Value* previous) {
  if (target.access == Access::Read) return target.act == Act::Adopts;
  return (target.has(TensorRecord::kRequiresGrad) && !record.has(OpRecord::kHasGradMode)) ||
         record.op->is(Special::BatchNorm) || record.op->changes_only_view ||
         (previous != nullptr && previous->source == Source::Leaf && previous->inputs.empty());
}

std::optional<FindingForm> way_out_of(const OpInfo& op) {
  if (op.is(Special::Item)) return FindingForm::Item;
  if (op.is(Special::ToNumPy)) return FindingForm::NumPy;
  return op.is(Special::ToList) ? std::optional(FindingForm::List) : std::nullopt;
}

// From NumPy 2.6 on, `torch.tensor` takes a scalar through DLPack, and shows only the copy of it.
bool copies_foreign_scalar(const OpInfo& op, const Value& input, const TensorRecord* operand) {
  return op.is(Family::Copy) && input.source == Source::Unknown && operand->rank == 0 &&
         operand->has(TensorRecord::kIsShared);
}

void describe_call(Value& value, const OpRecord& record) {
  value.trace = record.trace();
  value.step = record.known_step();
  value.reads_freed_graph = record.has(OpRecord::kReadsFreedGraph);
}

}  // namespace

Graph::Graph(std::uint64_t after) {
  storages_ = read_forward_ops(after, [&](const OpRecord& record, StorageIdentities& storages) {
    add(record, &storages);
    if (record.op->is(Special::Backward)) end_pass();
  });
}

// Most values have a list of inputs or an entry among the views, and each slot has its links.
std::size_t Graph::bytes() const {
  constexpr std::size_t kLinkBytes = 48;
  return (values_.size() * (sizeof(Value) + kLinkBytes)) +
         (slots_.size() * (sizeof(Slot) + sizeof(KnownStorage) + kLinkBytes));
}

Value& Graph::add_value(Source source, const TensorRecord* tensor, Value* input) {
  Value& value =
      values_.emplace_back(Value{.id = next_id(), .source = source, .made_for = first_id_of_pass_});
  if (input != nullptr) value.inputs.push_back(input);
  if (tensor == nullptr) return value;
  value.form = tensor->form();
  value.numel = tensor->numel();
  return value;
}

Graph::Slot* Graph::slot_of(const TensorRecord& tensor, std::uint64_t tick,
                            StorageIdentities* storages) {
  if (tensor.storage == nullptr || tensor.has(TensorRecord::kIsNumber)) return nullptr;
  WeakStorage storage = storages != nullptr ? storages->obtain(tensor.storage, tick)
                                            : refer_to(tensor.storage, &kStorageTraits);
  if (!storage) return nullptr;
  Slot& slot = slots_[storage.id()];
  slot.storage = std::move(storage);
  return &slot;
}

Value* Graph::known_value(Slot& slot, const TensorRecord& tensor) {
  const Form form = tensor.form();
  const auto view = slot.views.find(tensor.view.tensor);
  if (view != slot.views.end() && view->second->form == form) return view->second;
  if (slot.writer == nullptr || slot.writer->form == form) return slot.writer;
  Value& reshaped = add_value(Source::View, &tensor, slot.writer);
  reshaped.has_graph = slot.writer->has_graph;
  reshaped.views_vector = tensor.has(TensorRecord::kViewsVector);
  return slot.views[tensor.view.tensor] = &reshaped;
}

// Where a tensor differs from what is known of its storage, that shows what has run no op: `.data`,
// `requires_grad_` or a custom Function.
Value* Graph::value_of(const TensorRecord& tensor, Slot* slot, const Trace& here) {
  if (tensor.has(TensorRecord::kIsNumber)) {
    Value& number = add_value(Source::Number, &tensor);
    number.number = tensor.placement().scalar;
    return &number;
  }
  const auto derive = [&](Source source, Value* input, bool has_graph) {
    Value& value = add_value(source, &tensor, input);
    value.has_graph = has_graph;
    value.views_vector = tensor.has(TensorRecord::kViewsVector);
    return &value;
  };
  Value* known = slot == nullptr ? nullptr : known_value(*slot, tensor);
  const bool had_graph = known != nullptr && known->has_graph;
  const bool requires_grad = tensor.has(TensorRecord::kRequiresGrad);
  const auto data_of_known = [&] {
    Value* data = derive(Source::View, known, false);
    data->cut = CutKind::Data;
    data->trace = here;
    return data;
  };
  Value* value = nullptr;
  if (tensor.has(TensorRecord::kIsLeaf)) {
    if (known != nullptr && known->source == Source::Leaf) return known;
    // A leaf over values that have a graph was made from their `.data`.
    value = derive(Source::Leaf, had_graph ? data_of_known() : known, true);
    if (weights_ != nullptr && slot != nullptr)
      value->weight = weights_->obtain(tensor.weak_view(slot->storage));
  } else if (!had_graph && tensor.has(TensorRecord::kHasNode)) {
    value = derive(Source::Function, known, true);
  } else if (known == nullptr) {
    value = derive(requires_grad ? Source::Function : Source::Unknown, nullptr, requires_grad);
  } else if (had_graph && !requires_grad) {
    const bool is_the_result = known == slot->writer && slot->written == tensor.view.tensor;
    if (is_the_result && slot->stands_in) return known;
    // The result itself has no graph if its op has no derivative, or after `detach_`.
    value = is_the_result ? derive(Source::Unknown, nullptr, false) : data_of_known();
    value->is_cut_unseen = slot->writer == nullptr || slot->writer->source != Source::Leaf;
    value->trace = here;
    value->earlier = slot->latest;
  } else {
    return known;
  }
  if (slot == nullptr) return value;
  if (slot->writer == nullptr || (value->has_graph && !slot->writer->has_graph))
    slot->writer = value;
  return slot->views[tensor.view.tensor] = value;
}

Value* Graph::value_of(const at::Tensor& tensor, const Trace& here) {
  std::vector<std::uint64_t> words((longest_record_of<true>(tensor) + kWriterSlack) /
                                   sizeof(std::uint64_t));
  auto* at = reinterpret_cast<std::byte*>(words.data());
  const TensorRecord& record =
      write_tensor<true>(at, {&tensor, kNoColumn}, Act::Makes, Keeping::Scalar);
  return value_of(record, slot_of(record, 0, nullptr), here);
}

TensorRead Graph::read_of(const SeenTensor& seen) {
  Value& value = add_value(Source::Unknown, nullptr);
  value.form = seen.form;
  const auto slot = slots_.find(storages_.find(seen.storage, seen.tick));
  const Value* latest = slot == slots_.end() ? nullptr : slot->second.latest;
  while (latest != nullptr && latest->tick >= seen.tick) latest = latest->earlier;
  return {&value, latest, seen.storage, seen.view, 0, seen.requires_grad, seen.is_shared};
}

void Graph::add(const OpRecord& record, StorageIdentities* storages) {
  const OpInfo& op = *record.op;
  const Trace here = record.trace();
  c10::SmallVector<Feed, 4> feeds;
  for (const TensorRecord& operand : record.operands()) {
    if (operand.access == Access::Overwrite || op.is(Special::Lift) || op.changes_only_view)
      continue;
    Slot* slot = slot_of(operand, record.tick, storages);
    feeds.push_back(
        {value_of(operand, slot, here), &operand, slot == nullptr ? nullptr : slot->latest});
  }
  if (way_out_of(op)) return feeds.empty() ? void() : add_exit(record, feeds[0].value);
  if (const auto other = number_named(record, "other")) {
    feeds.push_back({&add_value(Source::Number, nullptr), nullptr, nullptr});
    feeds.back().value->number = *other;
  }
  // The lists of an optimizer's op are as long as the model has parameters.
  if (op.has(kColumns)) std::ranges::stable_sort(feeds, {}, &Feed::column);
  for (const TensorRecord& result : record.results()) {
    Slot* slot = slot_of(result, record.tick, storages);
    if (slot == nullptr) continue;
    if (!op.has(kColumns)) {
      add_result(record, result, *slot, feeds);
      continue;
    }
    std::vector<Feed> own;
    for (const std::int32_t column : {result.column, kNoColumn})
      std::ranges::copy(std::ranges::equal_range(feeds, column, {}, &Feed::column),
                        std::back_inserter(own));
    add_result(record, result, *slot, own);
  }
}

void Graph::add_exit(const OpRecord& record, Value* input) {
  if (input->source == Source::Unknown || input->source == Source::Lift) return;
  Value& exit = add_value(Source::Exit, &record.operands().front(), input);
  describe_call(exit, record);
  exit.exit = way_out_of(*record.op).value();
  exit.number = number_at(record.arguments(), ArgumentRecord::kValue).value_or(exit.number);
  if (input->has_graph) exit.cut = CutKind::Item;
  exits_.push_back(&exit);
  // In compiled code an array is a tensor too, and the ops on it are seen.
  for (const TensorRecord& array : record.results()) {
    if (Slot* slot = slot_of(array, record.tick, nullptr)) slot->writer = &exit;
  }
}

void Graph::add_result(const OpRecord& record, const TensorRecord& result, Slot& slot,
                       std::span<const Feed> feeds) {
  const OpInfo& op = *record.op;
  if (op.is(Special::Backward)) {
    if (feeds.empty() || !feeds[0].value->has_graph) return;
    Value& gradient = add_value(Source::Op, &result, feeds[0].value);
    describe_call(gradient, record);
    gradient.cut = CutKind::Gradient;
    slot.views.clear();
    slot.writer = &gradient;
    return;
  }
  const bool is_view = result.act == Act::Views && !op.is(Special::Detach);
  const bool is_lift =
      op.is(Special::Lift) || (feeds.size() == 1 && result.act == Act::Makes &&
                               copies_foreign_scalar(op, *feeds[0].value, feeds[0].tensor));
  if (is_lift) feeds = {};
  Value& value = add_value(is_lift ? Source::Lift : (is_view ? Source::View : Source::Op), &result);
  describe_call(value, record);
  value.op = &op;
  value.tick = record.tick;
  value.call_key = record.call_key;
  value.act = result.act;
  value.rounding = record.rounding;
  value.has_more_operands = record.has(OpRecord::kHasMoreOperands);
  value.is_shared = result.has(TensorRecord::kIsShared);
  value.view = result.view;
  value.storage = result.storage;
  value.earlier = std::exchange(slot.latest, &value);
  for (const auto& [input, operand, latest] : weights_ == nullptr ? feeds : feeds.first(0)) {
    if (input->source == Source::Number) continue;
    value.has_more_operands |= operand->storage == nullptr;
    if (operand->storage != nullptr)
      value.reads.push_back({input, latest, operand->storage, operand->view, operand->argument,
                             operand->has(TensorRecord::kRequiresGrad),
                             operand->has(TensorRecord::kIsShared)});
  }
  if (keeps_its_value(record, result, slot.writer)) return;
  for (const Feed& feed : feeds) {
    if (!op.has(kReadsOnlyForm) || feed.tensor == nullptr) value.inputs.push_back(feed.value);
  }
  if (op.is(Special::Lift)) {
    // The archive keeps no value, and what is that old counts as a constant.
    value.number = number_at(record.arguments(), ArgumentRecord::kValue).value_or(0);
  } else if (is_lift && !result.has(TensorRecord::kIsFull)) {
    value.number = 0;
  } else if (result.has(TensorRecord::kIsFull) && !is_view) {
    if (value.numel == 1) value.number = result.placement().scalar;
    value.dim = static_cast<int>(number_named(record, "dim").value_or(0));
  }
  value.views_vector = is_view && !value.inputs.empty() && value.inputs[0]->form.rank() == 1;
  give_graph_or_cut(value, record);
  if (result.act == Act::Views) {
    slot.views[result.view.tensor] = &value;
  } else {
    make_writer(record, result, slot, value);
  }
}

void Graph::make_writer(const OpRecord& record, const TensorRecord& result, Slot& slot,
                        Value& value) {
  Value* const previous = std::exchange(slot.writer, &value);
  slot.views.clear();
  slot.written = result.view.tensor;
  // Below autograd, torch hands an op a plain copy of a conjugated or negated view.
  slot.stands_in = value.is(Math::Clone) && !record.operands().empty() &&
                   record.operands().front().has(TensorRecord::kHasLazySign);
  if (result.access == Access::Read || previous == nullptr || !result.has(TensorRecord::kIsView) ||
      previous->numel == value.numel)
    return;
  // The storage now holds this part beside what it held before, as if they had been joined.
  static const OpInfo& join = pseudo_op("aten::cat");
  Value& whole = add_value(Source::Op, nullptr);
  whole.op = &join;
  whole.trace = value.trace;
  whole.form = previous->form;
  whole.numel = previous->numel;
  whole.inputs = {previous, &value};
  whole.has_graph = previous->has_graph || value.has_graph;
  slot.writer = &whole;
  slot.views[result.view.tensor] = &value;
}

Value* Graph::value_with_node(std::uint64_t sequence) {
  const auto found = std::find_if(values_.rbegin(), values_.rend(), [&](const Value& each) {
    return each.has_graph && each.op != nullptr && each.node == sequence;
  });
  return found == values_.rend() ? nullptr : &*found;
}

const Graph::Outline* Graph::outline_of(std::uint64_t node) const {
  const auto found = outlines_.find(node);
  return found == outlines_.end() ? nullptr : &found->second;
}

const Value* Graph::find(std::uint64_t id) const {
  return id >= first_id_ && id < next_id() ? &values_[id - first_id_] : nullptr;
}

std::vector<Value*> Graph::differentiate(std::span<Value* const> roots) {
  std::vector<Value*> reached;
  each_behind(roots, [&](Value& value) {
    if (!value.has_graph) return false;
    if (value.differentiated_in == 0) value.differentiated_in = first_id_of_pass_;
    reached.push_back(&value);
    return value.source != Source::Leaf && value.source != Source::Function;
  });
  return reached;
}

void Graph::clear() {
  first_id_ = next_id();
  values_.clear();
  exits_.clear();
  outlines_.clear();
  slots_.clear();
}

}  // namespace torchblame::detail
