#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <type_traits>

#include "anomaly/ops/call.h"
#include "anomaly/stacks/context.h"
#include "anomaly/tensors/weak_view.h"

// The plain records of which the log consists. A basic record says what an op has made from what.
// A full one has all that a survey asks about, and all that it takes to run the op again.

namespace torchblame::detail {

/// What an op has done to the storage of one of its results.
enum class Act : std::uint8_t {
  Makes,
  Views,
  Adopts,   ///< The op has pointed a tensor at the storage, or has reshaped one in place.
  Fills,    ///< The op has overwritten all of a storage that was there before.
  Updates,  ///< The op has computed all of its values anew from the old ones.
  WritesPart,
};

/// Whether a 0 in the result may stand for a value that was not 0.
enum class Rounding : std::uint8_t {
  Unknown,
  None,
  ToZero,
  FromOne,  ///< The op computes `1 - x`, which is 0 if an earlier op has rounded `x` to 1.
};

template <class T>
const T* found_after(const void* start, std::size_t bytes) {
  return reinterpret_cast<const T*>(static_cast<const std::byte*>(start) + bytes);
}

/// Steps through records that lie one after another, each as long as it needs to be.
template <class Record>
struct RecordCursor {
  using value_type = Record;
  using difference_type = std::ptrdiff_t;

  const Record& operator*() const { return *at; }
  RecordCursor& operator++() {
    at = found_after<Record>(at, at->length());
    return *this;
  }
  RecordCursor operator++(int) {
    return {std::exchange(at, found_after<Record>(at, at->length()))};
  }
  bool operator==(const RecordCursor&) const = default;

  const Record* at = nullptr;
};

template <class Record>
std::ranges::subrange<RecordCursor<Record>> records_between(const void* start, std::size_t first,
                                                            std::size_t last) {
  return {RecordCursor<Record>{found_after<Record>(start, first)},
          RecordCursor<Record>{found_after<Record>(start, last)}};
}

/// One argument of an op that is no tensor. A list is followed by a record for each of its items.
struct ArgumentRecord {
  enum class Kind : std::uint8_t { Int, Double, Bool, Ints, Doubles, Bools, Numbers, Text };
  /// The number that `item` has returned, or the first that became a tensor, has this position.
  static constexpr std::uint16_t kValue = std::numeric_limits<std::uint16_t>::max();
  static constexpr std::uint16_t kInList = kValue - 1;

  std::int64_t bits;  ///< For a list, this is its length.
  std::uint16_t position;
  Kind kind;
};

/// Where in its storage a tensor lies, besides its strides.
struct Placement {
  std::int64_t offset;
  std::size_t storage_bytes;
  /// A survey notes the value of a scalar on the CPU, and a deferred op the `digest_of` a shared
  /// operand there. Otherwise this is NaN.
  double scalar;
};

/// One operand or result. Its sizes follow it, and in a full record also its strides, its
/// placement, and the bytes of a small constant.
struct TensorRecord {
  enum Flag : std::uint16_t {
    kRequiresGrad = 1 << 0,
    kIsLeaf = 1 << 1,  ///< The tensor is a leaf that requires grad.
    kHasNode = 1 << 2,
    kIsView = 1 << 3,
    kIsScalar = 1 << 4,     ///< This is set only where the sizes are not known.
    kHasLazySign = 1 << 5,  ///< The tensor is a conjugated or a negated view.
    kIsShared = 1 << 6,     ///< See `may_be_shared`.
    kIsFull = 1 << 7,       ///< The flags below are set only in a full record.
    kIsNumber = 1 << 8,
    kIsDense = 1 << 9,
    kViewsVector = 1 << 10,
    kViewsLeaf = 1 << 11,
    kViewsTransposed = 1 << 12,
    kViewsOtherwise = 1 << 13,
    kHasBytes = 1 << 14,
  };
  static constexpr std::uint32_t kStillPinned = std::numeric_limits<std::uint32_t>::max();

  bool has(unsigned flag) const { return (flags & flag) != 0; }
  c10::IntArrayRef sizes() const { return {found_after<std::int64_t>(this, sizeof(*this)), rank}; }
  c10::IntArrayRef strides() const { return {sizes().end(), rank}; }
  const Placement& placement() const { return *found_after<Placement>(strides().end(), 0); }
  std::span<const std::byte> bytes() const {
    if (!has(kHasBytes)) return {};
    return {found_after<std::byte>(&placement(), sizeof(Placement)), placement().storage_bytes};
  }

  std::size_t basic_length() const { return sizeof(*this) + (rank * sizeof(std::int64_t)); }
  std::size_t length() const {
    if (!has(kIsFull)) return basic_length();
    return basic_length() + (rank * sizeof(std::int64_t)) + sizeof(Placement) +
           ((bytes().size() + 7) / 8 * 8);
  }

  Form form() const { return {c10::DimVector(sizes()), type, {device_type, device_index}}; }
  std::int64_t numel() const {
    return storage != nullptr || has(kIsScalar) ? c10::multiply_integers(sizes()) : 0;
  }
  /// Only a full record can give this.
  WeakView weak_view(WeakStorage identity) const {
    return {std::move(identity), placement().storage_bytes, form(),
            strides(),           placement().offset,        has(kIsDense)};
  }

  const void*
      storage;  ///< This is null for a tensor that is not ordinary, which has no sizes here.
  ViewId view;
  /// The log has pinned the storage for this many ticks, from that of its op on.
  mutable std::uint32_t pinned_for;
  std::int32_t column;
  std::uint16_t flags;
  c10::ScalarType type;
  c10::DeviceType device_type;
  c10::DeviceIndex device_index;
  std::uint8_t rank;
  std::uint8_t argument;
  Access access : 4;
  Act act : 4;
};

/// The node that is running in a backward pass. All of this is empty outside one.
struct RunningNode {
  TraceNode* stack;  ///< The node was made here.
  std::uint64_t sequence;
  /// This is null if only the node itself knows its name, which is then in the context.
  const std::string* name;
};

/// What a full record has right after its header.
struct OpDetail {
  /// Only a deferred op has these two. Many share a context, so that lacks what the record has.
  const Context* context;
  RunningNode running;
  std::uint64_t node_sequence;  ///< This numbers the op's node, if it has one.
  c10::StreamId stream;
  mutable bool awaits_journal;  ///< The op is deferred, and the journal has not read it yet.
};

/// One call of an op. Its arguments, its operands and its results follow it in that order.
struct OpRecord {
  enum Flag : std::uint8_t {
    kIsForward = 1 << 0,  ///< The program may compute with its results: see `may_make_operands`.
    kIsFull = 1 << 1,
    kHasGradMode = 1 << 2,
    kHadGradModeAtNode = 1 << 3,  ///< Gradients were on as the thread's latest node was made.
    kReadsFreedGraph = 1 << 4,    ///< The op detaches or reads what a backward pass has used.
    kIsExcused = 1 << 5,          ///< The op ran inside `ignore`.
    kIsUpdating = 1 << 6,         ///< See `ThreadState::is_updating`.
    kHasMoreOperands = 1 << 7,    ///< The archive has left some out.
  };
  static constexpr std::int64_t kNoStep = std::numeric_limits<std::int64_t>::min();

  bool has(unsigned flag) const { return (flags & flag) != 0; }
  Trace trace() const { return Trace::share(stack); }
  std::optional<std::int64_t> known_step() const {
    return step == kNoStep ? std::nullopt : std::optional(step);
  }
  const OpDetail& detail() const { return *found_after<OpDetail>(this, sizeof(*this)); }
  bool awaits_journal() const { return has(kIsFull) && detail().awaits_journal; }

  std::span<const ArgumentRecord> arguments() const {
    return {found_after<ArgumentRecord>(this, arguments_at()), argument_count};
  }
  auto operands() const { return records_between<TensorRecord>(this, operands_at(), results_at); }
  auto results() const { return records_between<TensorRecord>(this, results_at, ends_at); }
  auto tensors() const { return records_between<TensorRecord>(this, operands_at(), ends_at); }
  bool is_result(const TensorRecord& tensor) const { return &tensor >= results().begin().at; }
  /// True if the values of `result` can come from `operand`.
  bool feeds(const TensorRecord& operand, const TensorRecord& result) const {
    return operand.access != Access::Overwrite && !operand.has(TensorRecord::kIsNumber) &&
           (!op->has(kColumns) || operand.column == kNoColumn || operand.column == result.column);
  }
  /// The result is below `tick` for a tensor that this record has not pinned.
  std::uint64_t pinned_until(const TensorRecord& tensor) const {
    return tensor.pinned_for == TensorRecord::kStillPinned ? kForEver
                                                           : tick + tensor.pinned_for - 1;
  }
  std::uint32_t ticks_until(std::uint64_t end) const {
    return static_cast<std::uint32_t>(
        std::min<std::uint64_t>(end - tick + 1, TensorRecord::kStillPinned - 1));
  }

  std::size_t arguments_at() const { return sizeof(*this) + (has(kIsFull) ? sizeof(OpDetail) : 0); }
  std::size_t operands_at() const {
    return arguments_at() + (argument_count * sizeof(ArgumentRecord));
  }
  std::size_t length() const { return ends_at; }

  std::uint64_t tick;
  const OpInfo* op;
  TraceNode* stack;  ///< Whoever owns the record keeps a handle to this.
  std::int64_t step;
  std::uint32_t call_key;  ///< See `Trace::OfCall::key`. A whole stack has 0 here.
  std::uint32_t results_at;
  std::uint32_t ends_at;
  std::uint16_t argument_count;
  std::uint8_t flags;
  Rounding rounding;
};

/// A weak reference of torch's, which keeps the address in a record from being used again.
struct Pin {
  bool has_died() const { return c10::raw::weak_intrusive_ptr::use_count(storage) == 0; }

  c10::StorageImpl* storage;  ///< The log owns the reference, and a list of pins is cheap to move.
  const OpRecord* op;
  const TensorRecord* tensor;
};

using OpRecords = std::ranges::subrange<RecordCursor<OpRecord>>;

// These sizes are a part of the budget for a healthy op.
static_assert(sizeof(OpRecord) == 48 && std::is_trivially_copyable_v<OpRecord>);
static_assert(sizeof(TensorRecord) == 32 && std::is_trivially_copyable_v<TensorRecord>);
static_assert(sizeof(ArgumentRecord) == 16 && sizeof(OpDetail) % 8 == 0 &&
              sizeof(Placement) % 8 == 0);

}  // namespace torchblame::detail
