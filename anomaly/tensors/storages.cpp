#include "anomaly/tensors/storages.h"

#include <c10/util/flat_hash_map.h>

#include <vector>

#include "anomaly/base/progress.h"
#include "anomaly/base/record_memory.h"
#include "exceptions/shared_state.h"

namespace torchblame::detail {
namespace {

class Storages {
 public:
  StorageId find(const void* address) const {
    const auto found = by_address_.find(address);
    return found == by_address_.end() ? nullptr : found->second;
  }

  WeakStorage refer_to(const void* address, const StorageTraits* traits) {
    if (const StorageId known = find(address)) return WeakStorage(known);
    KnownStorage& fresh = blank();
    by_address_.emplace(address, &fresh);
    pinned_.push_back(&fresh);
    fresh.address = address;
    fresh.traits = traits;
    fresh.is_pinned.store(true, std::memory_order_release);
    WeakStorage handle(&fresh);
    // Even a tiny storage counts for something, or a loop over scalars would never be swept.
    constexpr std::size_t kLeastBytes = SweepSchedule::kPeriod / SweepSchedule::kFewest;
    if (const std::size_t due = schedule_.count(std::max(traits->hold(address), kLeastBytes)))
      sweep(due);
    return handle;
  }

  void sweep(std::size_t newest) {
    const auto first =
        pinned_.end() - static_cast<std::ptrdiff_t>(std::min(newest, pinned_.size()));
    const auto is_released = [&](KnownStorage* each) {
      if (!is_unused(each) && each->traits->is_alive(each->address)) return false;
      each->pinned_until = making_count();
      each->is_pinned.store(false, std::memory_order_release);
      by_address_.erase(each->address);
      each->traits->release(each->address);
      released_.push_back(each);
      return true;
    };
    pinned_.erase(std::remove_if(first, pinned_.end(), is_released), pinned_.end());
  }

 private:
  static bool is_unused(const KnownStorage* storage) {
    return storage->handles.load(std::memory_order_acquire) == 0;
  }

  // Each identity has room in every list from the start, so that a sweep allocates nothing.
  KnownStorage& blank() {
    if (spare_.empty()) {
      const auto unused = std::ranges::partition(released_, std::not_fn(is_unused));
      spare_.assign(unused.begin(), unused.end());
      released_.erase(unused.begin(), unused.end());
      while (spare_.size() < (released_.size() / 2) + SweepSchedule::kFewest)
        spare_.push_back(&all_.emplace_back());
      if (released_.capacity() < all_.size()) released_.reserve(2 * all_.size());
      if (pinned_.capacity() < all_.size()) pinned_.reserve(2 * all_.size());
    }
    KnownStorage* blank = spare_.back();
    spare_.pop_back();
    return *blank;
  }

  RecordDeque<KnownStorage> all_;
  ska::flat_hash_map<const void*, KnownStorage*> by_address_;
  std::vector<KnownStorage*> pinned_;    // They come oldest first.
  std::vector<KnownStorage*> released_;  // Records may still refer to these.
  std::vector<KnownStorage*> spare_;
  SweepSchedule schedule_;
};

bool is_alive_under_lock(const WeakStorage& storage) {
  return !storage.is_known_dead() && storage.id()->traits->is_alive(storage.last_address());
}

}  // namespace

WeakStorage refer_to(const void* storage, const StorageTraits* traits) {
  return storage == nullptr ? WeakStorage() : Locked<Storages>()->refer_to(storage, traits);
}

StorageId id_of(const void* storage) {
  return Locked<Storages>()->find(storage);
}

bool is_alive(const WeakStorage& storage) {
  if (storage.is_known_dead()) return false;
  const Locked<Storages> against_sweeps;
  return is_alive_under_lock(storage);
}

const void* hold_if_alive(const WeakStorage& storage) {
  const Locked<Storages> against_sweeps;
  if (!is_alive_under_lock(storage)) return nullptr;
  storage.id()->traits->hold(storage.last_address());
  return storage.last_address();
}

void release_dead_storages(std::size_t newest) {
  Locked<Storages>()->sweep(newest);
}

}  // namespace torchblame::detail
