#pragma once

#include <optional>
#include <span>
#include <vector>

#include "anomaly/ops/accelerator.h"
#include "cuda_assert/driver/device.h"

namespace torchblame::detail {

/// One device's scans. Each has a slot in host pages, which it writes only if it finds something,
/// so that what it has found can be read without a wait and outlives the context.
class ScanTable {
 public:
  explicit ScanTable(const Device& device);

  /// Launches the scans, and gives each its ticket. One with too many dimensions keeps 0.
  void enqueue(std::span<const Memory* const> memories, ScanRequest request, Stream stream,
               std::span<Ticket> tickets);
  /// Launches scans that share a slot of their own for good. The result is 0 if none is left.
  Ticket capture(std::span<const Memory* const> memories, Stream stream);

  std::optional<Scanned> result_of(Ticket ticket, c10::ScalarType type, bool is_gated) const;
  Kinds take_captured(Ticket ticket);
  bool has_alarm() const;
  void forget_alarm();
  bool has_captured_scans() const { return captured_ > 0; }

  static c10::DeviceIndex device_of(Ticket ticket);

 private:
  abi::ScanTarget target_for(std::size_t scans, ScanRequest request);
  template <class MakeTarget>
  void launch(std::span<const Memory* const> memories, Stream stream, MakeTarget make_target,
              std::span<Ticket> tickets);
  abi::ScanSlot& slot_at(std::size_t slot) const;

  const Device& device_;
  abi::ScanSlot* seen_;
  MappedPages pages_;
  Ticket next_;
  std::size_t captured_ = 0;
  abi::Word known_alarm_ = 0;
};

}  // namespace torchblame::detail
