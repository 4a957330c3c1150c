// The kernels of the built-in checks. Follows elementwise.cuh. NVRTC compiles them for the card at
// run time.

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

extern "C" __global__ void torchblame_check(const ConditionArgs args) {
  run_check<IsTrue>(args);
}

extern "C" __global__ void torchblame_check_indices(const ConditionArgs args) {
  run_check<IsInRange>(args);
}

extern "C" __global__ void torchblame_check_finite(const ConditionArgs args) {
  run_check<IsFinite>(args);
}

}  // namespace torchblame::abi
