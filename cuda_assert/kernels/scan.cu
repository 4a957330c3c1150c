// The kernels that look for non-finite values. Follows elementwise.cuh. A clean scan writes
// nothing.

namespace torchblame::abi {

// Each of these returns a bit for each `Finding`.
__device__ inline unsigned look_at_value(Word bits, const Format& format) {
  const Word magnitude = (bits & format.mask) ^ format.flip;
  if (magnitude < format.threshold) return magnitude >= format.huge ? 1U << kFoundHuge : 0;
  if (!format.has_inf || magnitude != format.threshold) return 1U << kFoundNaN;
  return 1U << (bits == magnitude ? kFoundPosInf : kFoundNegInf);
}

__device__ inline unsigned look_at_word(Word word, const Format& format) {
  unsigned found = 0;
  const int bits = 8 * format.width;
  for (int shift = 0; shift < 64; shift += bits) {
    found |= look_at_value((word << shift) >> (64 - bits), format);
  }
  return found;
}

struct alignas(kPacketBytes) Packet {
  Word low;
  Word high;
};

__device__ inline Word quick_test(Word word, const Format& format) {
  return ((word & format.quick_mask) + format.quick_add) & format.quick_top;
}

// A block reads every `gridDim.x`th chunk from `chunk` on. The values before the first whole packet
// and after the last belong to chunk 0.
__device__ inline unsigned look_at_chunks(const char* data, Index bytes, const Format& format,
                                          Index chunk) {
  const auto to_packet = static_cast<Index>((0 - reinterpret_cast<Word>(data)) % kPacketBytes);
  const Index head = to_packet < bytes ? to_packet : bytes;
  const Index packets = (bytes - head) / kPacketBytes;
  unsigned found = 0;
  if (chunk == 0 && threadIdx.x == 0) {
    for (Index at = 0; at < head; at += format.width)
      found |= look_at_value(load_bits(data + at, format.width), format);
    for (Index at = head + (packets * kPacketBytes); at < bytes; at += format.width)
      found |= look_at_value(load_bits(data + at, format.width), format);
  }
  const auto* body = reinterpret_cast<const Packet*>(data + head);
  const Index chunk_packets = static_cast<Index>(blockDim.x) * kPacketsPerThread;
  for (Index first = (chunk * chunk_packets) + threadIdx.x; first < packets;
       first += chunk_packets * gridDim.x) {
    // All loads are issued before any is tested, so that they overlap.
    Packet loaded[kPacketsPerThread];
    for (int i = 0; i < kPacketsPerThread; ++i) {
      const Index at = first + (static_cast<Index>(i) * blockDim.x);
      loaded[i] = body[at < packets ? at : first];
    }
    Word hits = 0;
    for (const Packet& packet : loaded)
      hits |= quick_test(packet.low, format) | quick_test(packet.high, format);
    if (hits == 0) continue;
    for (const Packet& packet : loaded)
      found |= look_at_word(packet.low, format) | look_at_word(packet.high, format);
  }
  return found;
}

// The fence lets a finding outlive a kernel behind this one that dies of the value.
__device__ inline void report_findings(const ScanTarget& target, int scan, unsigned found) {
  const int slot = scan * target.step;
  const Word ticket = target.ticket + static_cast<Word>(slot);
  for (int finding = 0; finding < kFindings; ++finding) {
    if ((found & (1U << finding)) == 0) continue;
    if (target.seen != nullptr && atomicExch(&target.seen[slot].found[finding], ticket) == ticket)
      continue;
    publish(&target.slots[slot].found[finding], ticket);
    if (target.host_alarm != nullptr && finding != kFoundHuge) {
      atomicMax(target.alarm, ticket);
      publish(target.host_alarm, ticket);
    }
    __threadfence_system();
  }
}

__device__ inline bool passes_gate(const ScanTarget& target, int scans) {
  if (target.gate == 0) return true;
  if (*target.alarm < target.gate) return false;
  for (Index scan = thread_number(); scan < scans; scan += thread_count()) {
    publish(&target.slots[scan].has_run, target.ticket + static_cast<Word>(scan));
    __threadfence_system();
  }
  return true;
}

__device__ inline Word peak_of_sample(const char* data, Index bytes, const Format& format) {
  const bool is_whole = bytes <= kWholeSampleBytes;
  const Index gap = bytes / kSamplePieces / kSamplePieceBytes * kSamplePieceBytes;
  Word peak = 0;
  for (Index at = 0; at < (is_whole ? bytes : kSamplePieceBytes); at += format.width) {
    // The loads of the pieces overlap, as none depends on another.
    for (Index piece = 0; piece < kSamplePieces; ++piece) {
      const Word bits = load_bits(data + (is_whole ? 0 : piece * gap) + at, format.width);
      const Word magnitude = (bits & format.mask) ^ format.flip;
      peak = magnitude > peak ? magnitude : peak;
    }
  }
  return peak ^ format.flip;
}

// Each thread samples a job of its own. The host may look before any wait, hence the fence.
template <class Args>
__device__ inline void take_samples(const Args& args) {
  for (Index scan = thread_number(); scan < args.count; scan += thread_count()) {
    const ScanJob& job = args.jobs[scan];
    ScanSlot& slot = args.target.slots[scan];
    publish(&slot.first_bits,
            peak_of_sample(job.data, static_cast<Index>(job.bytes_and_format >> 8),
                           args.formats[job.bytes_and_format & 0xff]));
    __threadfence_system();
    publish(&slot.has_run, args.target.ticket + static_cast<Word>(scan));
  }
}

// The chunks of all jobs are dealt to the blocks in turn. `gridDim.x` is a power of two.
template <class Args>
__device__ inline void run_scans(const Args& args) {
  if (args.target.only_samples) return take_samples(args);
  if (!passes_gate(args.target, args.count)) return;
  const Word chunk_bytes = Word{kPacketBytes} * kPacketsPerThread * kScanThreads;
  unsigned chunks_before = 0;
  for (int scan = 0; scan < args.count; ++scan) {
    const ScanJob& job = args.jobs[scan];
    const Word bytes = job.bytes_and_format >> 8;
    const auto chunks = static_cast<unsigned>((bytes + chunk_bytes - 1) / chunk_bytes);
    const unsigned chunk = (blockIdx.x - chunks_before) & (gridDim.x - 1);
    chunks_before += chunks;
    if (chunk >= chunks) continue;
    const Format& format = args.formats[job.bytes_and_format & 0xff];
    if (const unsigned found = look_at_chunks(job.data, static_cast<Index>(bytes), format, chunk))
      report_findings(args.target, scan, found);
    if (bytes == static_cast<Word>(format.width) && args.target.host_alarm != nullptr &&
        threadIdx.x == 0)
      publish(&args.target.slots[scan].first_bits, load_bits(job.data, format.width));
  }
}

extern "C" __global__ void torchblame_scan_few(const FewScanArgs args) {
  run_scans(args);
}

extern "C" __global__ void torchblame_scan_many(const ManyScanArgs args) {
  run_scans(args);
}

extern "C" __global__ void torchblame_scan_strided(const StridedScanArgs args) {
  if (!passes_gate(args.target, 1)) return;
  unsigned found = 0;
  for (Index i = thread_number(); i < args.shape.numel; i += thread_count()) {
    const char* at = nullptr;
    locate<1>(args.shape, &args.view, i, &at);
    found |= look_at_value(load_bits(at, args.format.width), args.format);
  }
  if (found != 0) report_findings(args.target, 0, found);
}

}  // namespace torchblame::abi
