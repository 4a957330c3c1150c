#pragma once

#include <unordered_map>
#include <vector>

#include "anomaly/makers/making.h"

namespace torchblame::detail {

/// The makings of storages that have outlived the ring of recent ones, each with its nearest
/// ancestors.
class Archive {
 public:
  /// No more than this many makings are kept for one making, counting itself.
  static constexpr std::size_t kMaxLineage = 24;

  /// False if a making of this storage would find no room. It forgets dead storages as it goes.
  bool admits(const Making& making, std::uint64_t now);

  /// Keeps `lineage`, whose first making is that of `storage`.
  void add(const WeakStorage& storage, RecordVector<Making> lineage);
  void add_view(const WeakStorage& storage, const Making& view);

  bool knows(const Sight& read) const;

  /// Adds to `lineage` what is kept of a tensor that one of its makings has read, as far as that
  /// fits.
  void extend(RecordVector<Making>& lineage, const Sight& read) const;

  void copy_into(std::vector<Making>& makings) const;

 private:
  struct Entry {
    std::size_t size() const { return first.size() + last_write.size() + views.size(); }
    /// Makings up to this number can have read the storage at its address.
    std::uint64_t held_until() const {
      return storage.is_known_dead() ? storage.id()->pinned_until : Making::kStillHeld;
    }

    WeakStorage storage;
    std::uint64_t since = 0;
    std::uint64_t line = 0;
    RecordVector<Making> first;
    RecordVector<Making> last_write;
    RecordVector<Making> views;
  };

  const Entry* find(const void* address, std::uint64_t reader) const;
  Entry& entry_for(const WeakStorage& storage, const Making& making);
  void prune(std::uint64_t now);

  // Dead storages may have had the address of a living one.
  std::unordered_multimap<const void*, Entry, std::hash<const void*>, std::equal_to<>,
                          RecordAllocator<std::pair<const void* const, Entry>>>
      entries_;
  RecordMap<std::uint64_t, std::size_t> storages_by_line_;
  std::size_t size_ = 0;
  std::size_t newcomers_ = 0;
};

}  // namespace torchblame::detail
