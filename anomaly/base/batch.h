#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "anomaly/base/record_memory.h"
#include "exceptions/report/rejected.h"
#include "torchblame/report.h"

namespace torchblame::detail {

/// The line that has given one tensor of a batch one of its properties, in a loader's worker.
struct WorkerTrail {
  std::size_t tensor = 0;  ///< This is its position among the tensors of the batch.
  Property property = Property::Dtype;
  std::int64_t dim = 0;
  Introduction introduction;
  Place place;
  TORCHBLAME_FIELDS(tensor, property, dim, introduction, place)
};

/// What the log of this process cannot tell about the batches of one loader.
struct BatchSource {
  std::optional<Place> sample_line;  ///< The program's own dataset returns its samples here.
  std::vector<WorkerTrail> trails;
  TORCHBLAME_FIELDS(sample_line, trails)
};

/// The samples that a loader put into one batch.
struct Batch {
  std::vector<std::string> all_indices() const { return {indices.begin(), indices.end()}; }

  RecordVector<std::string> indices;
  /// torch's own collator has made it, so each row is one sample's values and nothing else.
  bool is_stacked = false;
  std::shared_ptr<const BatchSource> source;
  /// For a batch from a worker, these are the addresses of its tensors' storages as it arrived.
  RecordVector<const void*> from_worker;
  std::uint64_t since = 0;  ///< Its thread has fetched it between these two ticks.
  std::uint64_t until = 0;
};

}  // namespace torchblame::detail
