#include "anomaly/findings/fresh_data.h"

#include <algorithm>
#include <utility>

namespace torchblame::detail {
namespace {

// An embedding selects from its weight, but its data are the indices.
bool only_shows_its_input(const Value& value) {
  return value.passes_on() || (value.op != nullptr && value.op->has(kSelects) && !value.cut &&
                               !value.inputs.empty() && !value.is(Family::Embedding));
}

// The tensor whose values another only shows, copies or repeats.
struct Original {
  explicit Original(const TensorRead& from) : value(from.value), read(&from) {
    for (; only_shows_its_input(*value); value = value->inputs.front()) {
      if (!value->reads.empty()) read = &value->reads.front();
    }
    if (is_older_than_graph()) value = read->value;
  }

  bool is_older_than_graph() const { return value->tick == 0; }

  const Value* value;
  const TensorRead* read;
};

}  // namespace

FreshData::FreshData(const Graph& graph, const std::unordered_set<const void*>& weights)
    : weights_(weights) {
  const auto is_computed = [](const Value& each) {
    return each.tick != 0 && !only_shows_its_input(each);
  };
  std::uint64_t latest_op = 0;
  for (const Value& value : graph.values()) {
    // Each result of an op lists the same reads.
    if (!is_computed(value) || std::exchange(latest_op, value.tick) == value.tick) continue;
    const void* user = user_of(value);
    for (const TensorRead& read : value.reads) {
      Tally& tally = tallies_[use_of(user, read)];
      ++tally.reads;
      tally.elements += read.value->numel;
    }
  }
  for (const Value& value : graph.values()) {
    if (is_computed(value)) results_.emplace(&value, freshness_of(value));
  }
}

const void* FreshData::user_of(const Value& reader) const {
  const auto weight =
      std::ranges::find_if(reader.reads, [&](const TensorRead& each) { return is_weight(each); });
  return weight == reader.reads.end() ? reader.op : weight->storage;
}

FreshData::Use FreshData::use_of(const void* user, const TensorRead& read) {
  const Original original(read);
  // The graph cannot tell apart tensors that are older than it, so their addresses do.
  if (original.is_older_than_graph())
    return {user, read.argument, original.read->storage, original.read->view.tensor};
  // One line may make a tensor of the same array again and again.
  if (original.value->source == Source::Lift)
    return {user, read.argument, original.value->trace.node(), 0};
  return {user, read.argument, original.value, 0};
}

FreshData::Freshness FreshData::freshness_of(const void* user, const TensorRead& read) const {
  const auto tally = tallies_.find(use_of(user, read));
  if (tally == tallies_.end()) return Freshness::Doubtful;
  const auto [reads, elements] = tally->second;
  const Value& original = *Original(read).value;
  if (original.source == Source::Lift && reads > 1)
    return elements == original.numel ? Freshness::Fresh : Freshness::Doubtful;
  // Whoever has read more of a tensor than there is has read some of it twice.
  if (elements > original.numel) return Freshness::Repeated;
  const auto result = results_.find(&original);
  const Freshness whole = result == results_.end() ? Freshness::Fresh : result->second;
  // The log does not say where a part begins, so parts differ only if they add up to the whole.
  return reads > 1 && elements < original.numel ? std::min(whole, Freshness::Doubtful) : whole;
}

FreshData::Freshness FreshData::freshness_of(const Value& result) const {
  if (result.inputs.empty()) {
    const bool is_drawn = result.op->is_seeded && result.op->stem != "bernoulli";
    return is_drawn || result.source == Source::Lift ? Freshness::Fresh : Freshness::Repeated;
  }
  // The largest operands hold the data, and smaller ones are such things as a mean or a mask.
  std::pair<std::int64_t, Freshness> largest{0, Freshness::Repeated};
  const void* user = user_of(result);
  for (const TensorRead& read : result.reads) {
    if (!is_weight(read))
      largest = std::max(largest, {read.value->numel, freshness_of(user, read)});
  }
  // A stack of samples is a loader's batch, and the passes through a loader are counted apart.
  const bool is_batch = result.is(Family::Stack) && largest.second == Freshness::Doubtful;
  return is_batch ? Freshness::Fresh : largest.second;
}

}  // namespace torchblame::detail
