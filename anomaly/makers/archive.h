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
  void add(const WeakStorage& storage, std::vector<Making> lineage);
  void add_view(const WeakStorage& storage, const Making& view);

  bool knows(const Sight& read) const;

  /// Adds to `lineage` what is kept of a tensor that one of its makings has read, as far as that
  /// fits.
  void extend(std::vector<Making>& lineage, const Sight& read) const;

  void copy_into(std::vector<Making>& makings) const;

 private:
  struct Entry {
    std::size_t size() const { return first.size() + last_write.size() + views.size(); }

    WeakStorage storage;
    std::uint64_t since = 0;
    std::uint64_t line = 0;
    std::uint64_t dead_since = 0;
    std::vector<Making> first;
    std::vector<Making> last_write;
    std::vector<Making> views;
  };

  Entry& entry_for(const WeakStorage& storage, const Making& making);
  void prune(std::uint64_t now);

  std::unordered_map<const void*, Entry> entries_;
  std::unordered_map<std::uint64_t, std::size_t> storages_by_line_;
  std::size_t size_ = 0;
  std::size_t newcomers_ = 0;
};

}  // namespace torchblame::detail
