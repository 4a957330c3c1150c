#pragma once

#include <cstddef>
#include <utility>

#include "anomaly/base/record_memory.h"
#include "anomaly/tensors/storages.h"

namespace torchblame::detail {

/// A value for each of some storages. It forgets the dead ones as it grows.
template <class T>
class StorageMap {
 public:
  T* find(StorageId id) {
    const auto found = items_.find(id);
    return found == items_.end() ? nullptr : &found->second.value;
  }

  /// The storage's value, which is made from `arguments` if it has none.
  template <class... Arguments>
  T& obtain(const WeakStorage& storage, Arguments&&... arguments) {
    if (T* known = find(storage.id())) return *known;
    count_newcomer();
    return items_.emplace(storage.id(), Item{storage, T{std::forward<Arguments>(arguments)...}})
        .first->second.value;
  }

  /// `obtain` does this for each new storage. A map that is full does it for each that it refuses.
  void count_newcomer() {
    constexpr std::size_t kSpare = 16;
    if (++newcomers_ > (items_.size() / 2) + kSpare) prune();
  }

  void prune() {
    newcomers_ = 0;
    std::erase_if(items_, [](const auto& each) { return !is_alive(each.second.storage); });
  }

  template <class Visit>
  void each_value(Visit visit) const {
    for (const auto& [id, entry] : items_) visit(entry.value);
  }

  std::size_t size() const { return items_.size(); }

 private:
  struct Item {
    WeakStorage storage;
    T value;
  };

  RecordMap<StorageId, Item> items_;
  std::size_t newcomers_ = 0;
};

}  // namespace torchblame::detail
