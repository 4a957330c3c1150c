#pragma once

#include <cstdint>
#include <map>
#include <tuple>
#include <unordered_map>
#include <unordered_set>

#include "anomaly/graph/graph.h"

namespace torchblame::detail {

/// Tells which tensors of a model's passes hold data that no other of those passes has had.
class FreshData {
 public:
  /// `weights` are the storages of the model, which are the same in every pass.
  FreshData(const Graph& graph, const std::unordered_set<const void*>& weights);

  bool is_fresh(const Value& reader, const TensorRead& read) const {
    return freshness_of(user_of(reader), read) == Freshness::Fresh;
  }

 private:
  enum class Freshness : std::uint8_t { Repeated, Doubtful, Fresh };
  // This names a user with one of its arguments, and then a tensor.
  using Use = std::tuple<const void*, std::uint8_t, const void*, std::uint32_t>;
  struct Tally {
    std::int64_t reads = 0;
    std::int64_t elements = 0;
  };

  bool is_weight(const TensorRead& read) const { return weights_.contains(read.storage); }
  // A user is a layer, which goes by its weight, or else a kind of op.
  const void* user_of(const Value& reader) const;
  static Use use_of(const void* user, const TensorRead& read);
  Freshness freshness_of(const void* user, const TensorRead& read) const;
  Freshness freshness_of(const Value& result) const;

  const std::unordered_set<const void*>& weights_;
  std::map<Use, Tally> tallies_;
  std::unordered_map<const Value*, Freshness> results_;
};

}  // namespace torchblame::detail
