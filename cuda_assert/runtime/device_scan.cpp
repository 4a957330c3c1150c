#include "cuda_assert/runtime/device_scan.h"

#include <algorithm>
#include <span>
#include <utility>

#include "cuda_assert/kernels/elements.h"

namespace torchblame::detail {
namespace {

// The log's limit, and room for the gradients that are scanned on top of it.
constexpr std::size_t kSlots = 65536;

}  // namespace

ScanTable::ScanTable(const Device& device)
    : device_(device),
      table_(static_cast<abi::ScanSlot*>(device.allocate_zeros(kSlots * sizeof(abi::ScanSlot)))),
      pages_(device.map_pages(kSlots * sizeof(abi::ScanSlot))) {}

bool ScanTable::enqueue(const Memory& memory, bool reads_value, Stream stream) {
  const Encoding& encoding = *memory.layout.encoding;
  abi::ScanArgs args{table_ + types_.size(), encoding.mask,    encoding.flip,
                     encoding.threshold,     encoding.has_inf, reads_value};
  if (types_.size() == kSlots || !describe_values(memory, args.shape, args.view)) return false;
  device_.launch(device_.scan, stream, args.shape.numel, &args);
  types_.push_back(c10::toRealValueType(memory.type));
  if (streams_.empty() || streams_.back() != stream) {
    std::erase(streams_, stream);
    streams_.push_back(stream);
  }
  return true;
}

std::vector<DeviceScan> ScanTable::collect() {
  const auto types = std::exchange(types_, {});
  const auto streams = std::exchange(streams_, {});
  if (types.empty()) return {};
  for (Stream other : std::span(streams).first(streams.size() - 1)) device_.wait_for(other);
  const std::span slots(static_cast<abi::ScanSlot*>(pages_.host), types.size());
  std::ranges::fill(slots, abi::ScanSlot{});
  abi::PublishArgs args{table_, static_cast<abi::ScanSlot*>(pages_.device), std::ssize(types)};
  device_.launch(device_.publish, streams.back(), args.count, &args);
  device_.wait_for(streams.back());

  std::vector<DeviceScan> scans;
  scans.reserve(slots.size());
  for (std::size_t i = 0; i < slots.size(); ++i) {
    const auto count = [&](int kind) { return static_cast<std::int64_t>(slots[i].counts[kind]); };
    scans.push_back({{count(0), count(1), count(2)}, decode(types[i], slots[i].first_bits)});
  }
  return scans;
}

}  // namespace torchblame::detail
