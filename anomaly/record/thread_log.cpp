#include "anomaly/record/thread_log.h"

#include <algorithm>
#include <atomic>
#include <bit>

#include "anomaly/base/thread_state.h"
#include "anomaly/record/archive.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kChunkBytes = 32768;
// A log of this length has the latest 2,000 ops or more, unless they have many operands.
constexpr std::size_t kUsualLogBytes = 16 * kChunkBytes;
// Once all logs together take this much, none grows except for the journal.
constexpr std::size_t kCrowdedBytes = 8 * kUsualLogBytes;
constexpr std::size_t kLargestReusedChunk = 32 * kChunkBytes;
// A record takes about this many times as much memory once the journal has read it.
constexpr std::size_t kGrowthInJournal = 3;

std::atomic<std::size_t> bytes_of_all_logs{0};
std::atomic<std::size_t> bytes_held{0};
std::atomic<std::uint64_t> held_after{0};

}  // namespace

bool LogChunk::is_held() const {
  return last_deferred_ > held_after.load(std::memory_order_relaxed);
}

void LogChunk::clear() {
  stacks_.clear();
  std::destroy(reinterpret_cast<Context*>(contexts_), reinterpret_cast<Context*>(end_));
  next_ = begin_;
  contexts_ = end_;
  last_deferred_ = 0;
}

ThreadLog::ThreadLog() {
  open_chunk(0);
}

void ThreadLog::release(const Pin& pin) {
  pin.tensor->pinned_for = pin.op->ticks_until(latest_tick());
  const void*& remembered = pinned_for_chunk_[hash_address<kRememberedBits>(pin.tensor->storage)];
  if (remembered == pin.tensor->storage) remembered = nullptr;
  c10::weak_intrusive_ptr<c10::StorageImpl>::reclaim(pin.storage);
}

[[gnu::hot, gnu::flatten]] void ThreadLog::sweep(std::size_t newest) {
  auto kept = pins_.end() - static_cast<std::ptrdiff_t>(std::min(newest, pins().size()));
  for (auto pin = kept; pin != pins_.end(); ++pin) {
    if (pin->has_died()) {
      release(*pin);
    } else {
      *kept++ = *pin;
    }
  }
  pins_.erase(kept, pins_.end());
}

// What a journal has added to one log does not crowd out the others.
void ThreadLog::set_capacity(std::size_t bytes) {
  bytes_of_all_logs += std::min(bytes, kUsualLogBytes) - std::min(capacity_, kUsualLogBytes);
  capacity_ = bytes;
}

bool ThreadLog::may_retire() const {
  return chunks_.size() >= 2 && !chunks_[0]->is_held() && !chunks_[1]->is_held();
}

// The pins of the second chunk go too, so that what is archived from there finds its ancestors in
// the first.
std::unique_ptr<LogChunk> ThreadLog::retire_oldest() {
  const std::span<const Pin> all = pins();
  const std::span<const Pin> old(all.begin(),
                                 std::ranges::partition_point(all, [&](const Pin& each) {
                                   return each.op->tick <= chunks_[1]->last_tick();
                                 }));
  archive_living(old, {chunks_[0]->records(), chunks_[1]->records()});
  for (const Pin& pin : old) release(pin);
  retired_pins_ += old.size();
  if (2 * retired_pins_ > pins_.size())
    pins_.erase(pins_.begin(),
                pins_.begin() + static_cast<std::ptrdiff_t>(std::exchange(retired_pins_, 0)));
  std::unique_ptr<LogChunk> oldest = std::move(chunks_.front());
  chunks_.pop_front();
  set_capacity(capacity_ - oldest->capacity());
  forgotten_until_ = oldest->last_tick();
  oldest->clear();
  return oldest;
}

void ThreadLog::open_chunk(std::size_t bytes) {
  const std::size_t wanted = std::bit_ceil(std::max(bytes, kChunkBytes));
  const bool is_long_enough = capacity_ >= kUsualLogBytes || bytes_of_all_logs >= kCrowdedBytes;
  // A log that has grown for a journal shrinks again once its ops are no longer deferred.
  if (capacity_ > kUsualLogBytes && !newest_->has_deferred() && may_retire()) retire_oldest();
  std::unique_ptr<LogChunk> chunk;
  for (std::size_t freed = 0; is_long_enough && freed < wanted && may_retire();) {
    chunk = retire_oldest();
    freed += chunk->capacity();
  }
  if (!chunk || chunk->capacity() < wanted ||
      chunk->capacity() > std::max(wanted, kLargestReusedChunk))
    chunk = std::make_unique<LogChunk>(wanted);
  // A chunk that is held keeps all later ones too, whatever ops they have.
  const bool is_for_journal =
      std::ranges::any_of(chunks_ | std::views::reverse, &LogChunk::is_held);
  const std::size_t held = is_for_journal ? bytes_held += chunk->capacity() : 0;
  if (is_for_journal && journal_budget_.is_spent_by(kGrowthInJournal * held))
    thread_state().is_journal_too_long = true;
  newest_ = chunks_.emplace_back(std::move(chunk)).get();
  set_capacity(capacity_ + newest_->capacity());
  forget_chunk_storages();
  kept_for_chunk_ = {};
}

bool is_held(const OpRecord& op) {
  return op.tick > held_after.load(std::memory_order_relaxed) && op.awaits_journal();
}

void stop_holding(std::uint64_t until) {
  held_after = until;
  bytes_held = 0;
}

}  // namespace torchblame::detail
