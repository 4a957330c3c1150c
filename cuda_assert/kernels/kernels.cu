// The built-in kernels. Follows elementwise.cuh. NVRTC compiles them for the card at run time.

namespace torchblame::abi {

struct IsTrue {
  static constexpr int kOperands = 1;
  __device__ static bool holds(const char* const* at, const ConditionArgs& /*args*/) {
    return *at[0] != 0;
  }
};

// The scalars are the lowest index, the size, and an index that is exempt.
struct IsInRange {
  static constexpr int kOperands = 1;
  __device__ static bool holds(const char* const* at, const ConditionArgs& args) {
    const Index index = args.operands[0].width == 8 ? load<Index>(at[0]) : load<int>(at[0]);
    const Scalar* rule = args.scalars;
    return (index >= rule[0].integer && index < rule[1].integer) || index == rule[2].integer;
  }
};

// The scalars are the mask, flip and threshold of the format.
struct IsFinite {
  static constexpr int kOperands = 1;
  __device__ static bool holds(const char* const* at, const ConditionArgs& args) {
    const auto bits = static_cast<Index>(load_bits(at[0], args.operands[0].width));
    const Scalar* format = args.scalars;
    return ((bits & format[0].integer) ^ format[1].integer) < format[2].integer;
  }
};

struct Counts {
  Word nans = 0;
  Word pos_infs = 0;
  Word neg_infs = 0;

  template <class T>
  __device__ void add(T bits, const ScanArgs& args) {
    const T magnitude = (bits & static_cast<T>(args.mask)) ^ static_cast<T>(args.flip);
    if (magnitude < static_cast<T>(args.threshold)) return;
    const bool is_inf = args.has_inf && magnitude == static_cast<T>(args.threshold);
    nans += is_inf ? 0 : 1;
    pos_infs += is_inf && bits == magnitude ? 1 : 0;
    neg_infs += is_inf && bits != magnitude ? 1 : 0;
  }
};

template <class T>
struct alignas(16) Packet {
  static constexpr int kLength = 16 / sizeof(T);
  T values[kLength];
};

template <class T>
__device__ inline Counts scan_as(const ScanArgs& args) {
  const View& view = args.view;
  Counts counts;
  Index done = 0;
  if (args.shape.rank == 1 && view.strides[0] == view.width &&
      reinterpret_cast<Word>(view.data) % 16 == 0) {
    const Index packets = args.shape.numel / Packet<T>::kLength;
    for (Index i = thread_number(); i < packets; i += thread_count()) {
      const Packet<T> packet = load<Packet<T>>(view.data + (16 * i));
      for (int lane = 0; lane < Packet<T>::kLength; ++lane) counts.add(packet.values[lane], args);
    }
    done = packets * Packet<T>::kLength;
  }
  for (Index i = done + thread_number(); i < args.shape.numel; i += thread_count()) {
    const char* at = nullptr;
    locate<1>(args.shape, &view, i, &at);
    counts.add(load<T>(at), args);
  }
  return counts;
}

extern "C" __global__ void torchblame_check(const ConditionArgs args) {
  run_check<IsTrue>(args);
}

extern "C" __global__ void torchblame_check_indices(const ConditionArgs args) {
  run_check<IsInRange>(args);
}

extern "C" __global__ void torchblame_check_finite(const ConditionArgs args) {
  run_check<IsFinite>(args);
}

// A clean scan writes nothing.
extern "C" __global__ void torchblame_scan(const ScanArgs args) {
  const Index width = args.view.width;
  const Counts counts = width == 4   ? scan_as<unsigned>(args)
                        : width == 2 ? scan_as<unsigned short>(args)
                        : width == 8 ? scan_as<Word>(args)
                                     : scan_as<unsigned char>(args);
  if (counts.nans > 0) atomicAdd(&args.slot->counts[0], counts.nans);
  if (counts.pos_infs > 0) atomicAdd(&args.slot->counts[1], counts.pos_infs);
  if (counts.neg_infs > 0) atomicAdd(&args.slot->counts[2], counts.neg_infs);
  if (args.reads_value && thread_number() == 0) {
    args.slot->first_bits = load_bits(args.view.data, width);
  }
}

// Moves the slots that were written to the host, which has cleared its copy.
extern "C" __global__ void torchblame_publish(const PublishArgs args) {
  for (Index i = thread_number(); i < args.count; i += thread_count()) {
    ScanSlot& slot = args.table[i];
    if ((slot.counts[0] | slot.counts[1] | slot.counts[2] | slot.first_bits) == 0) continue;
    for (int kind = 0; kind < 3; ++kind)
      publish(&args.host_table[i].counts[kind], slot.counts[kind]);
    publish(&args.host_table[i].first_bits, slot.first_bits);
    slot = ScanSlot{};
    __threadfence_system();
  }
}

}  // namespace torchblame::abi
