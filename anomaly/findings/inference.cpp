#include "anomaly/findings/inference.h"

#include <algorithm>
#include <bit>
#include <map>
#include <unordered_set>

#include "anomaly/graph/graph.h"
#include "anomaly/record/log.h"

namespace torchblame::detail {
namespace {

// On the CPU, all dropout is made with `bernoulli_`. A GPU's fused attention has a full record.
bool drops_values(const OpRecord& record) {
  const OpInfo& op = *record.op;
  if (op.is(Math::Dropout) || op.stem == "bernoulli") return true;
  return record.has(OpRecord::kIsFull) &&
         std::ranges::any_of(record.arguments(), [&](const ArgumentRecord& each) {
           return each.kind == ArgumentRecord::Kind::Double &&
                  each.position < op.arguments.size() &&
                  op.arguments[each.position].name == "dropout_p" &&
                  std::bit_cast<double>(each.bits) > 0;
         });
}

bool is_layer(const OpInfo& op) {
  return op.is(Family::MatrixProduct) || op.is(Family::Linear) || op.is(Family::Convolution);
}

// The tensor whose values this one only shows, copies or repeats.
const Value& base_of(const Value& value) {
  const Value* base = &value;
  while (base->passes_on() ||
         (base->op != nullptr && base->op->has(kSelects) && !base->cut && !base->inputs.empty()))
    base = base->inputs.front();
  return *base;
}

bool is_metric(const Value& value) {
  return value.numel == 1 || value.is(Math::PickLargest) || value.is(Math::IndexOfLargest);
}

void follow_passes(Inference& found, const Graph& graph,
                   const std::unordered_set<const void*>& weights) {
  const auto is_weight = [&](const TensorRead& read) { return weights.contains(read.storage); };
  std::map<std::pair<const void*, std::uintptr_t>, std::int64_t> values_read;
  std::unordered_set<const Value*> computed;  // These depend on a layer of the model.
  for (const Value& value : graph.values()) {
    if (std::ranges::any_of(value.inputs,
                            [&](const Value* each) { return computed.contains(each); })) {
      computed.insert(&value);
      found.has_metric |= is_metric(value);
    }
    const auto weight = std::ranges::find_if(value.reads, is_weight);
    const auto input = std::ranges::find_if_not(value.reads, is_weight);
    if (value.op == nullptr || !is_layer(*value.op) || weight == value.reads.end() ||
        input == value.reads.end() || input->value == nullptr)
      continue;
    computed.insert(&value);
    // A layer that has read more of a tensor than there is has read some of it twice.
    const Value& base = base_of(*input->value);
    // The graph cannot tell apart tensors that are older than it, so their addresses do.
    const bool is_older = input->value->source == Source::Unknown && input->latest == nullptr;
    const std::uintptr_t tensor =
        is_older ? input->view.tensor : reinterpret_cast<std::uintptr_t>(&base);
    const std::int64_t count = values_read[{weight->storage, tensor}] += input->value->numel;
    found.has_repeated_input |= count > base.numel;
  }
}

}  // namespace

Inference inference_since(std::uint64_t tick, const std::unordered_set<const void*>& storages) {
  Inference found;
  read_forward_ops(tick, [&](const OpRecord& record, StorageIdentities& /*identities*/) {
    if (record.has(OpRecord::kHasGradMode)) return;
    for (const TensorRecord& operand : record.operands())
      found.has_run |= is_layer(*record.op) && storages.contains(operand.storage);
    if (!drops_values(record)) return;
    if (const Trace line = Trace::share(record.stack);
        std::ranges::count(found.dropouts, line) == 0)
      found.dropouts.push_back(line);
  });
  if (!found.dropouts.empty()) follow_passes(found, Graph(tick), storages);
  return found;
}

}  // namespace torchblame::detail
