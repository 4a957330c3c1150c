#pragma once

#include <array>
#include <deque>
#include <unordered_map>
#include <vector>

#include "cuda_assert/checks/check_report.h"
#include "cuda_assert/driver/device.h"

namespace torchblame::detail {

struct Arrival {
  abi::Ring ring;
  CheckInfo check;
  CheckFailure failure;
};

/// The checks in flight on one device, and the pages through which they report. Reading it makes
/// no CUDA call, so that works after the context has died.
class Mailbox {
 public:
  explicit Mailbox(const Device& device);

  /// Remembers a check that is about to be launched. Throws `GpuFault` if no lane is left.
  abi::Launch register_check(CheckInfo check, Stream stream);
  void withdraw(const abi::Launch& launch);

  /// The failures that have come in since the last call. Without `thorough`, nearly free.
  std::vector<Arrival> collect(bool thorough);

  std::vector<Stream> busy_streams() const;
  /// A graph may be replayed on any stream.
  bool has_captured_checks() const { return lanes_.size() > lane_of_stream_.size(); }

 private:
  struct Lane {
    Stream stream;
    bool is_captured;
    std::deque<std::pair<abi::Word, CheckInfo>> checks;
    std::array<abi::Word, 2> dropped_seen{};
  };

  const CheckInfo* find(abi::Word id) const;
  void read_ring(abi::Ring ring, std::vector<Arrival>& arrivals);
  void read_dropped(std::size_t lane, std::vector<Arrival>& arrivals);

  MappedPages pages_;
  abi::Mailbox& mailbox_;
  abi::Counters* counters_;
  std::vector<Lane> lanes_;
  std::unordered_map<Stream, int> lane_of_stream_;
  std::array<std::array<abi::Word, abi::kRingLength>, abi::kRingCount> read_{};
  abi::Word launches_ = 0;
  abi::Word launches_at_sweep_ = 0;
};

}  // namespace torchblame::detail
