#pragma once

#include <cstddef>
#include <initializer_list>

// The parts of the CUDA driver and of NVRTC that we use, declared here so that building needs no
// toolkit. Enums are ints. A test compares all of this with `cuda.h` and `nvrtc.h`.

struct CUctx_st;
struct CUfunc_st;
struct CUmod_st;
struct CUstream_st;
struct _nvrtcProgram;  // NOLINT(bugprone-reserved-identifier)

// clang-format off
#define TORCHBLAME_DRIVER_FUNCTIONS(X)                                                    \
  X(cuGetErrorName, int, const char**)                                                    \
  X(cuDeviceGet, int*, int)                                                               \
  X(cuDeviceGetAttribute, int*, int, int)                                                 \
  X(cuDevicePrimaryCtxRetain, CUctx_st**, int)                                            \
  X(cuCtxGetCurrent, CUctx_st**)                                                          \
  X(cuCtxPushCurrent_v2, CUctx_st*)                                                       \
  X(cuCtxPopCurrent_v2, CUctx_st**)                                                       \
  X(cuCtxSynchronize, void)                                                               \
  X(cuModuleLoadData, CUmod_st**, const void*)                                            \
  X(cuModuleGetFunction, CUfunc_st**, CUmod_st*, const char*)                             \
  X(cuMemAlloc_v2, unsigned long long*, std::size_t)                                      \
  X(cuMemsetD8_v2, unsigned long long, unsigned char, std::size_t)                        \
  X(cuMemHostRegister_v2, void*, std::size_t, unsigned)                                   \
  X(cuMemHostAlloc, void**, std::size_t, unsigned)                                        \
  X(cuMemHostGetDevicePointer_v2, unsigned long long*, void*, unsigned)                   \
  X(cuStreamIsCapturing, CUstream_st*, int*)                                              \
  X(cuThreadExchangeStreamCaptureMode, int*)                                              \
  X(cuStreamQuery, CUstream_st*) \
  X(cuStreamSynchronize, CUstream_st*)                                                    \
  X(cuLaunchKernel, CUfunc_st*, unsigned, unsigned, unsigned, unsigned, unsigned,         \
    unsigned, unsigned, CUstream_st*, void**, void**)

#define TORCHBLAME_NVRTC_FUNCTIONS(X)                                                     \
  X(nvrtcVersion, int*, int*)                                                             \
  X(nvrtcGetNumSupportedArchs, int*)                                                      \
  X(nvrtcGetSupportedArchs, int*)                                                         \
  X(nvrtcCreateProgram, _nvrtcProgram**, const char*, const char*, int,                   \
    const char* const*, const char* const*)                                               \
  X(nvrtcDestroyProgram, _nvrtcProgram**)                                                 \
  X(nvrtcCompileProgram, _nvrtcProgram*, int, const char* const*)                         \
  X(nvrtcGetProgramLogSize, _nvrtcProgram*, std::size_t*)                                 \
  X(nvrtcGetProgramLog, _nvrtcProgram*, char*)                                            \
  X(nvrtcGetCUBINSize, _nvrtcProgram*, std::size_t*)                                      \
  X(nvrtcGetCUBIN, _nvrtcProgram*, char*)
// clang-format on

namespace torchblame::detail {

inline constexpr int kCapabilityMajor = 75;
inline constexpr int kCapabilityMinor = 76;
inline constexpr int kHostRegisterSupported = 99;
inline constexpr int kCompilationError = 6;
inline constexpr int kRelaxedCapture = 2;
inline constexpr unsigned kPortableAndMapped = 0x1 | 0x2;

/// The errors after which a context is of no more use.
constexpr bool is_fatal_result(int result) {
  for (const int fatal : {214, 226, 700, 702, 709, 710, 721, 810, 911}) {
    if (result == fatal) return true;
  }
  return result >= 714 && result <= 719;
}

/// The errors that last only as long as some capture does.
constexpr bool is_capture_result(int result) {
  return result >= 900 && result <= 908;
}

#define TORCHBLAME_DECLARE(name, ...) int (*name)(__VA_ARGS__) = nullptr;  // NOLINT(*-parentheses)
struct Driver {
  TORCHBLAME_DRIVER_FUNCTIONS(TORCHBLAME_DECLARE)
};
struct Nvrtc {
  TORCHBLAME_NVRTC_FUNCTIONS(TORCHBLAME_DECLARE)
};
#undef TORCHBLAME_DECLARE

}  // namespace torchblame::detail
