#pragma once

#include <string>
#include <vector>

#include "anomaly/base/record_memory.h"

namespace torchblame::detail {

/// The samples that a loader put into one batch.
struct Batch {
  std::vector<std::string> all_indices() const { return {indices.begin(), indices.end()}; }

  RecordVector<std::string> indices;
  /// torch's own collator has made it, so each row is one sample's values and nothing else.
  bool is_stacked = false;
};

}  // namespace torchblame::detail
