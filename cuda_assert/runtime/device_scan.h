#pragma once

#include <vector>

#include "anomaly/ops/accelerator.h"
#include "cuda_assert/driver/device.h"

namespace torchblame::detail {

/// One device's table of scan results. Each scan has a slot, and one kernel publishes them all.
class ScanTable {
 public:
  explicit ScanTable(const Device& device);

  /// False if the table is full, or the tensor has too many dimensions.
  bool enqueue(const Memory& memory, bool reads_value, Stream stream);

  /// Waits, and returns the scans since the last call in order.
  std::vector<DeviceScan> collect();

 private:
  const Device& device_;
  abi::ScanSlot* table_;
  MappedPages pages_;
  std::vector<c10::ScalarType> types_;
  std::vector<Stream> streams_;  ///< The last is the one that was used last.
};

}  // namespace torchblame::detail
