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

const Value& base_of(const Value& value) {
  const Value* base = &value;
  while (base->source == Source::View && !base->inputs.empty()) base = base->inputs.front();
  return *base;
}

// A layer that has read more of a tensor than there is has read some of it twice.
bool has_repeated_input(std::uint64_t tick, const std::unordered_set<const void*>& weights) {
  const Graph graph(tick);
  const auto is_weight = [&](const TensorRead& read) { return weights.contains(read.storage); };
  std::map<std::pair<const void*, const Value*>, std::int64_t> values_read;
  for (const Value& value : graph.values()) {
    const auto weight = std::ranges::find_if(value.reads, is_weight);
    const auto input = std::ranges::find_if_not(value.reads, is_weight);
    if (value.op == nullptr || !is_layer(*value.op) || weight == value.reads.end() ||
        input == value.reads.end() || input->value == nullptr)
      continue;
    const Value& base = base_of(*input->value);
    std::int64_t& count = values_read[{weight->storage, &base}];
    const bool is_known = count > 0;
    count += input->value->numel;
    if (is_known && count > base.numel) return true;
  }
  return false;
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
  found.has_repeated_input = !found.dropouts.empty() && has_repeated_input(tick, storages);
  return found;
}

}  // namespace torchblame::detail
