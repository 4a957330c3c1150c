// An elementwise test, and how its failure reaches the host. Follows kernel_abi.h.
//
// There are no barriers, shared memory or warp intrinsics here, so that a loop on the host can run
// the same source.

namespace torchblame::abi {

template <class T>
__device__ inline T load(const char* at) {
  return *reinterpret_cast<const T*>(at);
}

__device__ inline float float_from_bits(unsigned bits) {
  float value;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

__device__ inline float load_bfloat16(const char* at) {
  return float_from_bits(static_cast<unsigned>(load<unsigned short>(at)) << 16);
}

__device__ inline float load_float16(const char* at) {
  const unsigned bits = load<unsigned short>(at);
  const unsigned sign = (bits & 0x8000U) << 16;
  const unsigned rest = (bits & 0x7fffU) << 13;
  if (rest >= 0x0f800000U) return float_from_bits(sign | 0x7f800000U | rest);
  return float_from_bits(sign | rest) * float_from_bits(0x77800000U);  // 2^112 mends the bias.
}

__device__ inline Word load_bits(const char* at, Index width) {
  if (width == 4) return load<unsigned>(at);
  if (width == 2) return load<unsigned short>(at);
  return width == 8 ? load<Word>(at) : load<unsigned char>(at);
}

// The address of each view's element number `index`, in row-major order.
template <int Count>
__device__ inline void locate(const Shape& shape, const View* views, Index index, const char** at) {
  for (int i = 0; i < Count; ++i) at[i] = views[i].data;
  for (Index dim = shape.rank - 1; dim > 0; --dim) {
    const Index coordinate = index % shape.sizes[dim];
    index /= shape.sizes[dim];
    for (int i = 0; i < Count; ++i) at[i] += coordinate * views[i].strides[dim];
  }
  for (int i = 0; i < Count; ++i) at[i] += index * views[i].strides[0];
}

struct Tally {
  Word count;
  Index first;
};

template <class Test, class Args>
__device__ inline Tally tally(const Args& args, Index start, Index step) {
  Tally found{0, 0};
  for (Index index = start; index < args.shape.numel; index += step) {
    const char* at[Test::kOperands];
    locate<Test::kOperands>(args.shape, args.operands, index, at);
    if (!Test::holds(at, args) && found.count++ == 0) found.first = index;
  }
  return found;
}

template <int Count, class Args>
__device__ inline void read_operands(const Args& args, Index index, volatile Word* values) {
  const char* at[Count];
  locate<Count>(args.shape, args.operands, index, at);
  for (int i = 0; i < Count; ++i) values[i] = load_bits(at[i], args.operands[i].width);
}

#ifndef TORCHBLAME_ON_HOST

__device__ inline Index thread_number() {
  return (static_cast<Index>(blockIdx.x) * blockDim.x) + threadIdx.x;
}

__device__ inline Index thread_count() {
  return static_cast<Index>(gridDim.x) * blockDim.x;
}

__device__ inline void publish(Word* word, Word value) {
  *static_cast<volatile Word*>(word) = value;
}

// The number of a free record plus one, or 0. Only one check may ever trap: a second could cut the
// first one's record short.
__device__ inline Word claim(const Launch& launch) {
  Word* claimed = &launch.counters->claimed[launch.ring];
  for (Word seen = atomicAdd(claimed, 0ULL);;) {
    const Word consumed = *static_cast<volatile Word*>(&launch.mailbox->consumed[launch.ring]);
    if (seen >= (launch.ring == kTrap ? 1 : consumed + kRingLength)) return 0;
    const Word found = atomicCAS(claimed, seen, seen + 1);
    if (found == seen) return seen + 1;
    seen = found;
  }
}

template <int Count, class Args>
__device__ inline void report_failure(const Args& args, Word count, Index first) {
  const Launch& launch = args.launch;
  if (const Word ticket = claim(launch)) {
    Record& record = launch.mailbox->rings[launch.ring][(ticket - 1) % kRingLength];
    publish(&record.id, launch.id);
    publish(&record.count, count);
    publish(&record.first, static_cast<Word>(first));
    read_operands<Count>(args, first, record.values);
    __threadfence_system();
    publish(&record.ready, ticket);
    __threadfence_system();
    if (launch.ring == kTrap) __trap();
  } else if (launch.ring == kOrdinary) {
    LaneReport& report = launch.mailbox->lanes[launch.lane];
    const int kind = launch.only_warns ? 1 : 0;
    publish(&report.dropped_id[kind], launch.id);
    __threadfence_system();
    publish(&report.dropped[kind], ++launch.counters->lanes[launch.lane].dropped[kind]);
    __threadfence_system();
  }
}

// The last thread to arrive knows the totals. It leaves the counters ready for the next kernel.
template <class Test, class Args>
__device__ inline void run_check(const Args& args) {
  const Launch& launch = args.launch;
  LaneCounters& lane = launch.counters->lanes[launch.lane];
  const Tally found = tally<Test>(args, thread_number(), thread_count());
  if (found.count > 0) {
    atomicAdd(&lane.count, found.count);
    atomicMax(&lane.last_from_end, static_cast<Word>(args.shape.numel - found.first));
    __threadfence();
  }
  if (atomicAdd(&lane.arrived, 1ULL) + 1 < static_cast<Word>(thread_count())) return;
  __threadfence();
  atomicExch(&lane.arrived, 0ULL);
  if (const Word count = atomicExch(&lane.count, 0ULL)) {
    const auto from_end = static_cast<Index>(atomicExch(&lane.last_from_end, 0ULL));
    report_failure<Test::kOperands>(args, count, args.shape.numel - from_end);
  }
  publish(&launch.mailbox->lanes[launch.lane].finished, launch.id);
}

#endif

}  // namespace torchblame::abi
