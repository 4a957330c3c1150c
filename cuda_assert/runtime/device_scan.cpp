#include "cuda_assert/runtime/device_scan.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "cuda_assert/kernels/elements.h"

namespace torchblame::detail {
namespace {

// The slots are a ring, which a journal never fills. One more holds the alarm, and those of graphs
// follow.
constexpr std::size_t kSlots = 1 << 17;
constexpr std::size_t kAlarmSlot = kSlots;
constexpr std::size_t kCapturedSlots = 4096;
constexpr int kDeviceShift = 56;
constexpr abi::Word kMaxScanBlocks = 1024;

static_assert(abi::kWholeSampleBytes == kWholeSampleBytes && abi::kSamplePieces == kSamplePieces &&
              abi::kSamplePieceBytes == kSamplePieceBytes);

abi::Word load_word(const abi::Word& word) {
  return __atomic_load_n(&word, __ATOMIC_ACQUIRE);
}

template <class Has>
Kinds kinds_from(Has has) {
  return static_cast<Kinds>((has(abi::kFoundNaN) ? kNaN : 0) |
                            (has(abi::kFoundPosInf) ? kPosInf : 0) |
                            (has(abi::kFoundNegInf) ? kNegInf : 0));
}

abi::Format format_of(const Encoding& encoding) {
  abi::Format format{
      encoding.mask,  encoding.flip,   encoding.threshold, huge_magnitude_of(encoding), 0, 1, 1,
      encoding.width, encoding.has_inf};
  // Without a sign bit to carry into, every word gets the closer look.
  const abi::Word top = abi::Word{1} << ((8 * encoding.width) - 1);
  if (encoding.mask >= top) return format;
  const auto repeated = [&](abi::Word value) {
    for (int bits = 8 * encoding.width; bits < 64; bits *= 2) value |= value << bits;
    return value;
  };
  format.quick_mask = repeated(encoding.mask);
  format.quick_add = repeated(top - format.huge);
  format.quick_top = repeated(top);
  return format;
}

// The jobs of one launch.
class DenseScans {
 public:
  bool has_room_for(const Memory& memory) const {
    return args_.count < abi::ManyScanArgs::kMaxJobs &&
           (encodings_.size() < abi::kMaxFormats ||
            std::ranges::count(encodings_, memory.layout.encoding) > 0);
  }

  void add(const Memory& memory) {
    const auto format = static_cast<std::size_t>(
        std::ranges::find(encodings_, memory.layout.encoding) - encodings_.begin());
    if (format == encodings_.size()) {
      encodings_.push_back(memory.layout.encoding);
      args_.formats[format] = format_of(*memory.layout.encoding);
    }
    const auto bytes = static_cast<abi::Word>(memory.region.end - memory.region.begin);
    args_.jobs[args_.count++] = {reinterpret_cast<const char*>(memory.layout.data),
                                 (bytes << 8) | format};
    chunks_ +=
        1 + (bytes / (abi::Word{abi::kPacketBytes} * abi::kPacketsPerThread * abi::kScanThreads));
  }

  // The short argument is the start of the long one.
  void launch(const Device& device, Stream stream, const abi::ScanTarget& target) {
    args_.target = target;
    const auto blocks = static_cast<unsigned>(
        target.only_samples ? 1 : std::min(std::bit_ceil(chunks_), kMaxScanBlocks));
    const bool are_few = args_.count <= abi::FewScanArgs::kMaxJobs;
    device.launch_blocks(are_few ? device.scan_few : device.scan_many, stream, blocks,
                         abi::kScanThreads, &args_);
    args_.count = 0;
    chunks_ = 0;
    encodings_.clear();
  }

 private:
  abi::ManyScanArgs args_{};
  c10::SmallVector<const Encoding*, abi::kMaxFormats> encodings_;
  abi::Word chunks_ = 0;
};

}  // namespace

ScanTable::ScanTable(const Device& device)
    : device_(device),
      seen_(
          static_cast<abi::ScanSlot*>(device.allocate_zeros((kSlots + 1) * sizeof(abi::ScanSlot)))),
      pages_(device.map_pages((kSlots + 1 + kCapturedSlots) * sizeof(abi::ScanSlot))),
      next_((static_cast<Ticket>(device.index()) << kDeviceShift) + kSlots) {}

c10::DeviceIndex ScanTable::device_of(Ticket ticket) {
  return static_cast<c10::DeviceIndex>(ticket >> kDeviceShift);
}

abi::ScanSlot& ScanTable::slot_at(std::size_t slot) const {
  return static_cast<abi::ScanSlot*>(pages_.host)[slot];
}

abi::ScanTarget ScanTable::target_for(std::size_t scans, ScanRequest request) {
  if ((next_ % kSlots) + scans > kSlots) next_ += kSlots - (next_ % kSlots);
  const Ticket first = std::exchange(next_, next_ + scans);
  auto* slots = static_cast<abi::ScanSlot*>(pages_.device);
  return {.slots = slots + (first % kSlots),
          .seen = seen_ + (first % kSlots),
          .host_alarm = request.is_alarming ? &slots[kAlarmSlot].has_run : nullptr,
          .alarm = &seen_[kAlarmSlot].has_run,
          .ticket = first,
          .gate = request.gate,
          .step = 1,
          .only_samples = request.only_samples};
}

template <class MakeTarget>
void ScanTable::launch(std::span<const Memory* const> memories, Stream stream,
                       MakeTarget make_target, std::span<Ticket> tickets) {
  DenseScans dense;
  std::vector<std::size_t> positions;
  const auto flush = [&] {
    if (positions.empty()) return;
    const abi::ScanTarget target = make_target(positions.size());
    dense.launch(device_, stream, target);
    for (std::size_t i = 0; i < positions.size(); ++i)
      tickets[positions[i]] = target.ticket + (i * static_cast<Ticket>(target.step));
    positions.clear();
  };
  for (std::size_t i = 0; i < memories.size(); ++i) {
    const Memory& memory = *memories[i];
    if (memory.region.dense) {
      if (!dense.has_room_for(memory)) flush();
      dense.add(memory);
      positions.push_back(i);
    } else if (abi::StridedScanArgs args{}; describe_values(memory, args.shape, args.view)) {
      args.target = make_target(1);
      args.format = format_of(*memory.layout.encoding);
      device_.launch(device_.scan_strided, stream, args.shape.numel, &args);
      tickets[i] = args.target.ticket;
    }
  }
  flush();
}

void ScanTable::enqueue(std::span<const Memory* const> memories, ScanRequest request, Stream stream,
                        std::span<Ticket> tickets) {
  if (request.gate != 0 && device_of(request.gate) != device_.index()) return;
  launch(memories, stream, [&](std::size_t scans) { return target_for(scans, request); }, tickets);
}

Ticket ScanTable::capture(std::span<const Memory* const> memories, Stream stream) {
  if (captured_ == kCapturedSlots) return 0;
  const std::size_t slot = kAlarmSlot + ++captured_;
  const abi::ScanTarget target{
      .slots = static_cast<abi::ScanSlot*>(pages_.device) + slot,
      .ticket = (static_cast<Ticket>(device_.index()) << kDeviceShift) + slot};
  std::vector<Ticket> tickets(memories.size());
  launch(memories, stream, [&](std::size_t /*scans*/) { return target; }, tickets);
  return target.ticket;
}

std::optional<Scanned> ScanTable::result_of(Ticket ticket, c10::ScalarType type,
                                            bool is_gated) const {
  const abi::ScanSlot& slot = slot_at(ticket % kSlots);
  if (next_ - ticket > kSlots || (is_gated && load_word(slot.has_run) != ticket))
    return std::nullopt;
  const auto has = [&](abi::Finding finding) { return load_word(slot.found[finding]) == ticket; };
  return Scanned{kinds_from(has), has(abi::kFoundHuge),
                 decode(c10::toRealValueType(type), load_word(slot.first_bits))};
}

Kinds ScanTable::take_captured(Ticket ticket) {
  abi::ScanSlot& slot = slot_at(ticket % (Ticket{1} << kDeviceShift));
  return kinds_from([&](abi::Finding finding) {
    if (load_word(slot.found[finding]) == 0) return false;
    __atomic_store_n(&slot.found[finding], 0, __ATOMIC_RELEASE);
    return true;
  });
}

bool ScanTable::has_alarm() const {
  return load_word(slot_at(kAlarmSlot).has_run) != known_alarm_;
}

void ScanTable::forget_alarm() {
  known_alarm_ = load_word(slot_at(kAlarmSlot).has_run);
}

}  // namespace torchblame::detail
