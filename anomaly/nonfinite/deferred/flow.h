#pragma once

#include <unordered_map>
#include <vector>

#include "anomaly/nonfinite/deferred/entry.h"

namespace torchblame::detail {

/// A use, with the position of its entry in the journal.
struct Spot {
  std::size_t entry;
  Use* use;
};

/// The writes whose values a use sees.
struct Sources {
  std::vector<Spot> writes;  ///< The latest comes first.
  bool reach_back = false;   ///< The use also sees values that were there before the journal began.
};

/// Says how values have flowed through the storages of a journal.
class Flow {
 public:
  explicit Flow(const Entries& entries);

  Entry& entry(std::size_t index) const { return *entries_[index]; }
  std::size_t size() const { return entries_.size(); }

  Sources sources_of(Spot read) const;
  /// True if the storage is alive, holds these values by now, and nothing has written over them.
  bool is_current(Spot spot) const;
  /// Fills in the kinds of a use, if other uses of the same values tell them.
  void infer(Spot spot) const;

 private:
  /// The uses of the same storage before `spot` and after it, each in the order of time.
  std::pair<std::span<const Spot>, std::span<const Spot>> around(Spot spot) const;
  bool ends_collective(std::size_t index, const Use& use, std::span<const Spot> earlier) const;
  bool has_landed(Spot spot, std::span<const Spot> later) const;

  const Entries& entries_;
  /// Each stream has run as far as its latest scan, which is at this position.
  std::unordered_map<c10::StreamId, std::size_t> waited_for_;
  std::unordered_map<StorageId, std::vector<Spot>> by_storage_;
};

}  // namespace torchblame::detail
