#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "exceptions/report/weak_storage.h"

// Gives each storage that a record refers to an identity that outlives it. torch tells nobody when
// a storage dies, so we hold a weak reference to it. That keeps its small header allocated, which
// splits the heap as `base/record_memory.h` describes, so we drop the reference soon after.

namespace torchblame::detail {

/// The operations on a storage. They let code that has no torch refer to one.
struct StorageTraits {
  /// Takes a weak reference, and returns the number of bytes that the storage has on the host.
  std::size_t (*hold)(const void* storage);
  void (*release)(const void* storage);
  bool (*is_alive)(const void* storage);
};

/// The caller has a reference to the storage during these two. The id is null if no record has it.
WeakStorage refer_to(const void* storage, const StorageTraits* traits);
StorageId id_of(const void* storage);

/// A new identity for a storage that has died without one.
WeakStorage refer_to_dead(const void* address, const StorageTraits* traits);

bool is_alive(const WeakStorage& storage);

/// Takes one more weak reference for the caller, and returns null if the storage is dead.
const void* hold_if_alive(const WeakStorage& storage);

/// Drops the weak references to the dead among this many of the newest storages.
void release_dead_storages(std::size_t newest);

inline constexpr std::uint64_t kForEver = std::numeric_limits<std::uint64_t>::max();

/// Between these two ticks, a weak reference has kept an address from going to another storage.
struct Pinning {
  const void* address;
  std::uint64_t since;
  std::uint64_t until;  ///< This is `kForEver` while the reference is held.
  WeakStorage storage;
};

/// Tells apart, after the fact, the storages that have had one address. Two moments are of the same
/// storage if pinnings that overlap cover the time between them.
class StorageIdentities {
 public:
  StorageIdentities() = default;
  /// The pinnings of all `WeakStorage`s are added to those given.
  StorageIdentities(std::vector<Pinning> pinnings, const StorageTraits* traits);

  /// The result is empty if nothing had pinned the address then. The caller must see to it that the
  /// references which were still held are not dropped during the call.
  WeakStorage obtain(const void* address, std::uint64_t tick);
  /// This gives only the identities that exist already, and so may be called at any time.
  StorageId find(const void* address, std::uint64_t tick) const;

 private:
  std::optional<std::size_t> position_of(const void* address, std::uint64_t tick) const;

  const StorageTraits* traits_ = nullptr;
  std::vector<Pinning> merged_;  // These are sorted by address, and then by time.
};

/// Says when to look for dead storages in a list. Most die young, so the newest few are looked at
/// after each 256 KiB of tensors, twice as many after twice as much, and so on. A dead one then
/// wastes at most some kilobytes for each living one that is newer.
class SweepSchedule {
 public:
  static constexpr std::size_t kFewest = 16;
  static constexpr std::size_t kPeriod = std::size_t{1} << 18;
  /// Even a tiny storage counts for this much, or a loop over scalars would never be swept.
  static constexpr std::size_t kLeastBytes = kPeriod / kFewest;

  /// Counts a new tensor. The result is how many of the newest storages are due, and mostly 0.
  std::size_t count(std::size_t bytes) {
    const std::uint64_t changed = made_ ^ (made_ + bytes);
    made_ += bytes;
    return changed < kPeriod ? 0 : kFewest * std::bit_floor(changed / kPeriod);
  }

 private:
  std::uint64_t made_ = 0;
};

/// The bytes of a storage from a tensor's first element to its last. A region is valid only while
/// its tensor lives, or else while a `WeakStorage` refers to `known`.
struct Region {
  const void* storage = nullptr;
  const StorageTraits* traits = nullptr;
  std::int64_t begin = 0;
  std::int64_t end = 0;
  bool dense = true;  ///< The tensor covers every one of those bytes.
  /// The tensor has this many elements, which tells a diagonal from its matrix.
  std::int64_t count = 0;
  StorageId known = nullptr;  ///< If this is set, the storage may be dead.

  bool overlaps(const Region& other) const { return begin < other.end && other.begin < end; }
  StorageId id() const { return known != nullptr ? known : id_of(storage); }
  WeakStorage weak_storage() const {
    return known != nullptr ? WeakStorage(known) : refer_to(storage, traits);
  }
};

}  // namespace torchblame::detail
