#pragma once

#include <cstddef>
#include <utility>

#include "anomaly/base/addresses.h"
#include "anomaly/base/record_memory.h"
#include "anomaly/tensors/storages.h"

namespace torchblame::detail {

/// A value for each of some storages. It forgets the dead ones as it grows.
template <class T>
class StorageMap {
 public:
  StorageMap() = default;
  /// The map keeps its addresses in `filter`, which can be asked without the map's lock.
  explicit StorageMap(AddressFilter& filter) : filter_(&filter) {}

  const T* find(StorageId id) const {
    const auto found = items_.find(id);
    return found == items_.end() ? nullptr : &found->second.value;
  }
  T* find(StorageId id) { return const_cast<T*>(std::as_const(*this).find(id)); }

  /// The storage's value, which is made from `arguments` if it has none.
  template <class... Arguments>
  T& obtain(const WeakStorage& storage, Arguments&&... arguments) {
    if (T* known = find(storage.id())) return *known;
    count_newcomer();
    T& value = items_.emplace(storage.id(), Item{storage, T{std::forward<Arguments>(arguments)...}})
                   .first->second.value;
    if (filter_ != nullptr) filter_->add(storage.last_address());
    return value;
  }

  /// `obtain` does this for each new storage. A map that is full does it for each that it refuses.
  void count_newcomer() {
    constexpr std::size_t kSpare = 4;
    if (++newcomers_ > (items_.size() / 2) + kSpare) prune();
  }

  void prune() {
    if (keeps_dead) return;
    newcomers_ = 0;
    erase_if([](const WeakStorage& storage, const T&) { return !is_alive(storage); });
  }

  void erase(StorageId id) { erase_at(items_.find(id)); }

  /// These two call their function with each storage and its value.
  template <class Test>
  void erase_if(Test is_unwanted) {
    for (auto each = items_.begin(); each != items_.end();)
      each =
          is_unwanted(each->second.storage, each->second.value) ? erase_at(each) : std::next(each);
  }
  template <class Visit>
  void each(Visit visit) {
    for (auto& [id, item] : items_) visit(item.storage, item.value);
  }

  std::size_t size() const { return items_.size(); }

  bool keeps_dead = false;

 private:
  struct Item {
    WeakStorage storage;
    T value;
  };
  using Items = RecordMap<StorageId, Item>;

  Items::iterator erase_at(Items::iterator place) {
    if (filter_ != nullptr) filter_->remove(place->second.storage.last_address());
    return items_.erase(place);
  }

  Items items_;
  AddressFilter* filter_ = nullptr;
  std::size_t newcomers_ = 0;
};

}  // namespace torchblame::detail
