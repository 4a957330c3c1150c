#include "anomaly/tensors/storages.h"

#include <c10/util/flat_hash_map.h>

#include <vector>

#include "anomaly/base/progress.h"
#include "anomaly/base/record_memory.h"
#include "anomaly/base/shared_state.h"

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
    fresh.pinned_since = next_tick();
    fresh.pinned_until = kForEver;
    fresh.is_pinned.store(true, std::memory_order_release);
    WeakStorage handle(&fresh);
    if (const std::size_t due =
            schedule_.count(std::max(traits->hold(address), SweepSchedule::kLeastBytes)))
      sweep(due);
    return handle;
  }

  WeakStorage refer_to_dead(const Pinning& pinning, const StorageTraits* traits) {
    KnownStorage& fresh = blank();
    fresh.address = pinning.address;
    fresh.traits = traits;
    fresh.pinned_since = pinning.since;
    fresh.pinned_until = pinning.until;
    released_.push_back(&fresh);
    return WeakStorage(&fresh);
  }

  void add_pinnings(std::vector<Pinning>& pinnings) const {
    for (const auto* list : {&pinned_, &released_}) {
      for (const KnownStorage* each : *list) {
        if (!is_unused(each))
          pinnings.push_back(
              {each->address, each->pinned_since, each->pinned_until, WeakStorage(each)});
      }
    }
  }

  void sweep(std::size_t newest) {
    const auto first =
        pinned_.end() - static_cast<std::ptrdiff_t>(std::min(newest, pinned_.size()));
    const auto is_released = [&](KnownStorage* each) {
      if (!is_unused(each) && each->traits->is_alive(each->address)) return false;
      each->pinned_until = latest_tick();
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
  ska::flat_hash_map<const void*, KnownStorage*, std::hash<const void*>, std::equal_to<const void*>,
                     RecordAllocator<std::pair<const void*, KnownStorage*>>>
      by_address_;
  RecordVector<KnownStorage*> pinned_;    // These come oldest first.
  RecordVector<KnownStorage*> released_;  // Records may still refer to these.
  RecordVector<KnownStorage*> spare_;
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

StorageIdentities::StorageIdentities(std::vector<Pinning> pinnings, const StorageTraits* traits)
    : traits_(traits) {
  Locked<Storages>()->add_pinnings(pinnings);
  std::ranges::sort(pinnings, {},
                    [](const Pinning& each) { return std::pair(each.address, each.since); });
  for (Pinning& each : pinnings) {
    if (merged_.empty() || merged_.back().address != each.address ||
        merged_.back().until < each.since) {
      merged_.push_back(std::move(each));
      continue;
    }
    Pinning& last = merged_.back();
    last.until = std::max(last.until, each.until);
    if (each.storage) last.storage = std::move(each.storage);
  }
}

std::optional<std::size_t> StorageIdentities::position_of(const void* address,
                                                          std::uint64_t tick) const {
  const auto next = std::ranges::upper_bound(
      merged_, std::pair(address, tick), {},
      [](const Pinning& each) { return std::pair(each.address, each.since); });
  if (next == merged_.begin() || (next - 1)->address != address || (next - 1)->until < tick)
    return std::nullopt;
  return next - 1 - merged_.begin();
}

WeakStorage StorageIdentities::obtain(const void* address, std::uint64_t tick) {
  const auto position = position_of(address, tick);
  if (!position) return {};
  Pinning& pinning = merged_[*position];
  if (!pinning.storage) {
    pinning.storage = pinning.until == kForEver
                          ? refer_to(address, traits_)
                          : Locked<Storages>()->refer_to_dead(pinning, traits_);
  }
  return pinning.storage;
}

StorageId StorageIdentities::find(const void* address, std::uint64_t tick) const {
  const auto position = position_of(address, tick);
  return position ? merged_[*position].storage.id() : nullptr;
}

WeakStorage refer_to_dead(const void* address, const StorageTraits* traits) {
  return Locked<Storages>()->refer_to_dead({address, 0, 0}, traits);
}

void release_dead_storages(std::size_t newest) {
  Locked<Storages>()->sweep(newest);
}

}  // namespace torchblame::detail
