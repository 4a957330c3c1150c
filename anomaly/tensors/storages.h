#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "exceptions/weak_storage.h"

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

bool is_alive(const WeakStorage& storage);

/// Takes one more weak reference for the caller, and returns null if the storage is dead.
const void* hold_if_alive(const WeakStorage& storage);

/// Drops the weak references to the dead among this many of the newest storages.
void release_dead_storages(std::size_t newest);

/// Says when to look for dead storages in a list. Most die young, so the newest few are looked at
/// after each 256 KiB of tensors, twice as many after twice as much, and so on. A dead one then
/// wastes at most some kilobytes for each living one that is newer.
class SweepSchedule {
 public:
  static constexpr std::size_t kFewest = 16;
  static constexpr std::size_t kPeriod = std::size_t{1} << 18;

  /// Counts a new tensor. The result is how many of the newest storages are due, and mostly 0.
  std::size_t count(std::size_t bytes) {
    const std::uint64_t changed = made_ ^ (made_ + bytes);
    made_ += bytes;
    return changed < kPeriod ? 0 : kFewest * std::bit_floor(changed / kPeriod);
  }

 private:
  std::uint64_t made_ = 0;
};

}  // namespace torchblame::detail
