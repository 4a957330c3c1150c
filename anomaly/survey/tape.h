#pragma once

#include <c10/util/flat_hash_map.h>

#include <map>
#include <span>
#include <vector>

#include "anomaly/base/record_memory.h"
#include "anomaly/ops/call.h"
#include "anomaly/survey/value.h"

namespace torchblame::detail {

/// Every value that one thread has computed in a few steps, with all that it was computed from.
/// Unlike an autograd graph it goes on where gradients stop, and unlike the ring of makings it
/// loses nothing. It keeps no tensor alive.
class Tape {
 public:
  explicit Tape(WeightLedger& weights) : weights_(weights) {}

  void add_call(const Call& call);
  void add_views(const OpInfo& op, const at::Tensor& base, std::span<const at::Tensor> views);
  /// `grad` has returned this for some `outputs`, and has made no graph for it.
  void add_gradient(const at::Tensor& gradient, std::span<Value* const> outputs, const Trace& call);
  void add_exit(const at::Tensor& tensor, FindingForm way, double number);

  /// The value that a tensor has now. A new one is made if it has changed unseen.
  Value* value_of(const at::Tensor& tensor);
  /// The latest value whose node has this sequence number, or null.
  Value* value_with_node(std::uint64_t sequence);
  /// The result is null once the tape has been cleared.
  const Value* find(std::uint64_t id) const;
  bool has_read(StorageId storage) const { return slots_.contains(storage); }

  const RecordDeque<Value>& values() const { return values_; }
  /// The exits of values that were computed on the tape.
  std::span<Value* const> exits() const { return exits_; }
  std::uint64_t next_id() const { return first_id_ + values_.size(); }
  bool is_full() { return budget_.is_spent_by(bytes()); }
  bool is_half_full() { return budget_.is_spent_by(2 * bytes()); }
  void clear();

  /// Marks the values that a gradient from `roots` goes through, and returns them.
  std::vector<Value*> differentiate(std::span<Value* const> roots);
  /// What is taped from now on belongs to the next backward pass.
  void end_pass() { first_id_of_pass_ = next_id(); }
  std::uint64_t first_id_of_pass() const { return first_id_of_pass_; }
  bool was_differentiated_before(const Value& value) const {
    return value.source != Source::Leaf && value.differentiated_in != 0 &&
           value.differentiated_in != first_id_of_pass_;
  }

 private:
  struct Slot {
    WeakStorage storage;
    Value* writer = nullptr;
    const void* written = nullptr;  // The writer's result is the tensor at this address.
    bool stands_in = false;  // That tensor has a graph, though it does not require a gradient.
    // A later tensor at the address of one of these would also need its storage and its shape.
    std::map<const void*, Value*, std::less<>,
             RecordAllocator<std::pair<const void* const, Value*>>>
        views;
  };

  std::size_t bytes() const;
  Value& add(Source source, const at::Tensor& tensor);
  Value& derive(Source source, const at::Tensor& tensor, Value* input);
  Value* recorded(Slot& slot, const at::Tensor& tensor);
  Slot* slot_of(const at::Tensor& tensor);
  void add_result(const Call& call, const Operand& result, const Trace& trace);

  WeightLedger& weights_;
  RecordDeque<Value> values_;
  std::vector<Value*> exits_;
  RecordMap<StorageId, Slot> slots_;
  RecordBudget budget_;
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
