#include "anomaly/findings/inference.h"

#include <algorithm>
#include <bit>
#include <unordered_map>
#include <unordered_set>

#include "anomaly/findings/fresh_data.h"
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

bool is_metric(const Value& value) {
  return value.numel == 1 || value.is(Math::PickLargest) || value.is(Math::IndexOfLargest);
}

void follow_passes(Inference& found, std::uint64_t tick,
                   const std::unordered_set<const void*>& weights) {
  // The log may begin within a pass, so it takes three runs of each layer to show two whole ones.
  constexpr int kRunsForTwoPasses = 3;
  const std::uint64_t known_after = std::max(tick, forgotten_until());
  found.is_whole = known_after == tick;
  const Graph graph(known_after);
  std::unordered_map<const void*, int> runs_by_weight;
  const auto is_weight = [&](const TensorRead& read) { return weights.contains(read.storage); };
  const FreshData data(graph, weights);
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
    ++runs_by_weight[weight->storage];
    found.may_repeat_input |= !data.is_fresh(value, *input);
  }
  const auto is_rare = [](const auto& each) { return each.second < kRunsForTwoPasses; };
  found.may_repeat_input |= !found.is_whole && std::ranges::any_of(runs_by_weight, is_rare);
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
  if (!found.dropouts.empty()) follow_passes(found, tick, storages);
  return found;
}

}  // namespace torchblame::detail
