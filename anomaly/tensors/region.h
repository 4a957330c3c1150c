#pragma once

#include <cstdint>

#include "exceptions/weak_storage.h"

namespace torchblame::detail {

/// The bytes of a storage from a tensor's first element to its last. A region is valid only while
/// something else refers to the storage.
struct Region {
  const void* storage = nullptr;
  const StorageTraits* traits = nullptr;
  std::int64_t begin = 0;
  std::int64_t end = 0;
  bool dense = true;       ///< The tensor covers every one of those bytes.
  std::int64_t count = 0;  ///< It has this many elements, which tells a diagonal from its matrix.

  bool overlaps(const Region& other) const { return begin < other.end && other.begin < end; }
  WeakStorage weak_storage() const { return {storage, traits}; }
};

}  // namespace torchblame::detail
