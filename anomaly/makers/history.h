#pragma once

#include <unordered_map>
#include <vector>
#include "anomaly/makers/making.h"

namespace torchblame::detail {

/// The makings that were known when this was made, by storage. Each answer is null if it is not
/// known.
class History {
 public:
  History();
  History(const History&) = delete;
  History& operator=(const History&) = delete;

  /// The making that gave the storage its dtype and its device, or else the earliest that filled
  /// it.
  const Making* root_of(const Sight& sight) const;

  /// The making that gave the tensor its shape: a view, or that root.
  const Making* shaper_of(const Sight& sight) const;

  /// The last making that put values into the storage, unless an unseen write has followed it.
  const Making* writer_of(const Sight& sight) const;

  /// The same for a tensor whose version is not known.
  const Making* last_seen_writer_of(const Sight& sight) const;

 private:
  /// They come newest first.
  std::vector<const Making*> makings_of(const Sight& sight) const;

  std::vector<Making> makings_;
  std::unordered_map<const void*, std::vector<const Making*>> by_storage_;
};

}  // namespace torchblame::detail
