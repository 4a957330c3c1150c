#pragma once

#include <array>
#include <memory>
#include <span>

#include "anomaly/base/addresses.h"
#include "anomaly/record/records.h"

namespace torchblame::detail {

/// Some pages of a log. Records fill them from the front, and contexts from the back.
class LogChunk : public InRecordMemory {
 public:
  explicit LogChunk(std::size_t capacity)
      : begin_(static_cast<std::byte*>(allocate_pages(capacity))), end_(begin_ + capacity) {}
  ~LogChunk() {
    clear();
    free_pages(begin_, capacity());
  }
  LogChunk(const LogChunk&) = delete;
  LogChunk& operator=(const LogChunk&) = delete;

  std::size_t capacity() const { return end_ - begin_; }
  std::size_t room() const { return contexts_ - next_; }
  OpRecords records() const { return records_between<OpRecord>(begin_, 0, next_ - begin_); }
  std::uint64_t last_tick() const { return last_tick_; }
  bool has_deferred() const { return last_deferred_ != 0; }
  /// True if the journal may still ask for a record in here.
  bool is_held() const;
  /// The latest context, or null.
  const Context* context() const {
    return contexts_ == end_ ? nullptr : found_after<Context>(contexts_, 0);
  }

  /// The next record is written here, and counts once it has been committed.
  std::byte* next() const { return next_; }
  void commit(const OpRecord& record, bool is_deferred) {
    next_ += record.length();
    last_tick_ = record.tick;
    if (is_deferred) last_deferred_ = record.tick;
  }
  void add_context(Context&& context) {
    contexts_ -= sizeof(Context);
    new (contexts_) Context(std::move(context));
  }
  void keep(const Trace& stack) { stacks_.push_back(stack); }
  void clear();

 private:
  std::byte* begin_;
  std::byte* end_;
  std::byte* next_ = begin_;
  std::byte* contexts_ = end_;
  std::uint64_t last_tick_ = 0;
  std::uint64_t last_deferred_ = 0;
  RecordVector<Trace> stacks_;
};

/// The chunks and the pins of one thread. Once it is long enough, its oldest chunk is used again.
class ThreadLog {
 public:
  ThreadLog();

  const LogChunk& newest() const { return *newest_; }
  const RecordDeque<std::unique_ptr<LogChunk>>& chunks() const { return chunks_; }
  /// This is the tick of the latest op that the chunks no longer have, or 0.
  std::uint64_t forgotten_until() const { return forgotten_until_; }
  /// The pins come oldest first.
  std::span<const Pin> pins() const { return std::span(pins_).subspan(retired_pins_); }

  LogChunk& chunk_with_room(std::size_t bytes) {
    if (newest_->room() < bytes) [[unlikely]]
      open_chunk(bytes);
    return *newest_;
  }

  void pin(const OpRecord& op, const TensorRecord& record) {
    auto* storage =
        const_cast<c10::StorageImpl*>(static_cast<const c10::StorageImpl*>(record.storage));
    const Pin pin{storage, &op, &record};
    pins_.push_back(pin);
    c10::raw::weak_intrusive_ptr::incref(storage);
    record.pinned_for = TensorRecord::kStillPinned;
  }

  /// Keeps a stack for a record of the newest chunk. A loop has the same few stacks again and
  /// again.
  TraceNode* keep(const Trace& stack) {
    TraceNode* node = stack.node();
    const TraceNode*& kept = kept_for_chunk_[hash_address<kRememberedStackBits>(node)];
    if (kept != node) {
      newest_->keep(stack);  // This can throw, and the stack must then not count as kept.
      kept = node;
    }
    return node;
  }

  /// True the first time that this is asked of a storage for the newest chunk.
  bool is_new_to_chunk(const void* storage) {
    return std::exchange(pinned_for_chunk_[hash_address<kRememberedBits>(storage)], storage) !=
           storage;
  }
  void forget_chunk_storages() { pinned_for_chunk_ = {}; }

  /// Counts the bytes of new tensors, and sweeps when that is due. The result is how many were due.
  std::size_t count_bytes(std::size_t bytes) { return sweep_if_due(by_bytes_.count(bytes)); }
  void count_op() { sweep_if_due(by_ops_.count(SweepSchedule::kLeastBytes)); }
  /// Drops the dead among this many of the newest pins.
  [[gnu::noinline]] void sweep(std::size_t newest);

 private:
  static constexpr int kRememberedBits = 7;
  static constexpr int kRememberedStackBits = 6;

  std::size_t sweep_if_due(std::size_t due) {
    if (due != 0) [[unlikely]]
      sweep(due);
    return due;
  }
  [[gnu::noinline]] void open_chunk(std::size_t bytes);
  void set_capacity(std::size_t bytes);
  bool may_retire() const;
  std::unique_ptr<LogChunk> retire_oldest();
  void release(const Pin& pin);

  LogChunk* newest_ = nullptr;
  RecordVector<Pin> pins_;
  std::size_t retired_pins_ = 0;  // These are at the front, and are erased only once they are most.
  SweepSchedule by_ops_;
  SweepSchedule by_bytes_;
  RecordDeque<std::unique_ptr<LogChunk>> chunks_;
  std::size_t capacity_ = 0;
  std::uint64_t forgotten_until_ = 0;
  RecordBudget journal_budget_;
  std::array<const void*, std::size_t{1} << kRememberedBits> pinned_for_chunk_{};
  std::array<const TraceNode*, std::size_t{1} << kRememberedStackBits> kept_for_chunk_{};
};

/// True for a deferred op that the journal may still ask for.
bool is_held(const OpRecord& op);

/// Ends the hold on the deferred ops up to a tick, in the logs of all threads.
void stop_holding(std::uint64_t until);

}  // namespace torchblame::detail
