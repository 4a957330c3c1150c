#pragma once

#include <cstdint>

#include "anomaly/tensors/storages.h"

namespace torchblame::detail {

/// The bytes of a storage from a tensor's first element to its last. A region is valid only while
/// its tensor lives, or else while a `WeakStorage` refers to `known`.
struct Region {
  const void* storage = nullptr;
  const StorageTraits* traits = nullptr;
  std::int64_t begin = 0;
  std::int64_t end = 0;
  bool dense = true;       ///< The tensor covers every one of those bytes.
  std::int64_t count = 0;  ///< It has this many elements, which tells a diagonal from its matrix.
  StorageId known = nullptr;  ///< If this is set, the storage may be dead.

  bool overlaps(const Region& other) const { return begin < other.end && other.begin < end; }
  StorageId id() const { return known != nullptr ? known : id_of(storage); }
  WeakStorage weak_storage() const {
    return known != nullptr ? WeakStorage(known) : refer_to(storage, traits);
  }
};

}  // namespace torchblame::detail
