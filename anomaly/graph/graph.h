#pragma once

#include <c10/util/flat_hash_map.h>

#include <map>
#include <span>
#include <vector>

#include "anomaly/graph/value.h"

namespace torchblame::detail {

/// The values that some ops of the log have computed, each with all that it was computed from.
/// Unlike autograd's graph, this goes on where gradients stop. It keeps no tensor alive.
class Graph {
 public:
  /// A survey's graph begins empty, and enters its leaves in `weights`.
  explicit Graph(WeightLedger& weights) : weights_(&weights) {}
  /// A report's graph has the forward ops of all threads after a tick, as far as they are known.
  explicit Graph(std::uint64_t after = 0);

  /// Adds an op whose tensors are all still alive.
  void add(const OpRecord& record) { add(record, nullptr); }

  /// The value that a tensor has now. One that has changed unseen gets a new one, made `here`.
  Value* value_of(const at::Tensor& tensor, const Trace& here);
  /// Finds a tensor in a report's graph, as if an op had read it at the moment that it was seen.
  TensorRead read_of(const SeenTensor& seen);
  /// The latest value whose node has this sequence number, or null.
  Value* value_with_node(std::uint64_t sequence);
  /// The result is null once the graph has been cleared.
  const Value* find(std::uint64_t id) const;
  bool has_read(StorageId storage) const { return slots_.contains(storage); }

  /// The ops inside a compiled call, for whose node they stand.
  struct Outline {
    std::vector<Value*> inputs;  ///< There is one for each of the node's edges.
    std::vector<Value*> outputs;
  };
  void add_outline(std::uint64_t node, Outline outline) { outlines_[node] = std::move(outline); }
  const Outline* outline_of(std::uint64_t node) const;

  const RecordDeque<Value>& values() const { return values_; }
  /// The exits of values that ops of this graph have computed.
  std::span<Value* const> exits() const { return exits_; }
  std::size_t bytes() const;
  void clear();

  /// Marks the values that a gradient from `roots` goes through, and returns them.
  std::vector<Value*> differentiate(std::span<Value* const> roots);
  /// What is added from now on belongs to the next backward pass.
  void end_pass() { first_id_of_pass_ = next_id(); }
  std::uint64_t first_id_of_pass() const { return first_id_of_pass_; }
  bool is_of_this_pass(const Value& value) const { return value.id >= first_id_of_pass_; }
  bool was_differentiated_before(const Value& value) const {
    return value.source != Source::Leaf && value.differentiated_in != 0 &&
           value.differentiated_in != first_id_of_pass_;
  }

 private:
  // What is known of one storage.
  struct Slot {
    WeakStorage storage;
    const Value* latest = nullptr;
    Value* writer = nullptr;    // The storage holds this value as a whole.
    std::uint32_t written = 0;  // This is the `ViewId::tensor` of the writer's result.
    bool stands_in = false;     // That tensor has a graph, though it does not require a gradient.
    // A later tensor at the address of one of these would also need its storage and its shape.
    std::map<std::uint32_t, Value*, std::less<>,
             RecordAllocator<std::pair<const std::uint32_t, Value*>>>
        views;
  };
  struct Feed;

  std::uint64_t next_id() const { return first_id_ + values_.size(); }
  Value& add_value(Source source, const TensorRecord* tensor, Value* input = nullptr);
  Slot* slot_of(const TensorRecord& tensor, std::uint64_t tick, StorageIdentities* storages);
  Value* known_value(Slot& slot, const TensorRecord& tensor);
  Value* value_of(const TensorRecord& tensor, Slot* slot, const Trace& here);
  void add(const OpRecord& record, StorageIdentities* storages);
  void add_exit(const OpRecord& record, Value* input);
  void add_result(const OpRecord& record, const TensorRecord& result, Slot& slot,
                  std::span<const Feed> feeds);
  void make_writer(const OpRecord& record, const TensorRecord& result, Slot& slot, Value& value);

  WeightLedger* weights_ = nullptr;
  RecordDeque<Value> values_;
  RecordVector<Value*> exits_;
  RecordMap<std::uint64_t, Outline> outlines_;
  RecordMap<StorageId, Slot> slots_;
  StorageIdentities storages_;
  std::uint64_t first_id_ = 1;
  std::uint64_t first_id_of_pass_ = 1;
};

/// Calls `visit` once for each value behind `roots`, counting those. The inputs of a value are
/// visited only if that returns true.
template <class Visit>
void each_behind(std::span<Value* const> roots, Visit visit) {
  ska::flat_hash_set<const Value*> seen;
  std::vector<Value*> pending(roots.rbegin(), roots.rend());
  while (!pending.empty()) {
    Value* value = pending.back();
    pending.pop_back();
    if (seen.insert(value).second && visit(*value))
      pending.insert(pending.end(), value->inputs.rbegin(), value->inputs.rend());
  }
}

}  // namespace torchblame::detail
