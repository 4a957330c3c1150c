// Compiles only if our declarations match the CUDA Toolkit's headers. It is plain C++.

#include <cuda.h>
#include <nvrtc.h>

#include <type_traits>

#include "cuda_assert/driver/driver_api.h"
using namespace torchblame::detail;
template <class T>
struct Plain {
  using Type = T;
};
template <class T>
  requires(std::is_enum_v<T> && sizeof(T) == 4)
struct Plain<T> {
  using Type = int;
};
template <class T>
  requires std::is_enum_v<T>
struct Plain<T*> {
  using Type = Plain<T>::Type*;
};
template <class R, class... A>
struct Plain<R(A...)> {
  using Type = Plain<R>::Type(typename Plain<A>::Type...);
};
#define SAME(name, ...) \
  static_assert(std::is_same_v<Plain<decltype(name)>::Type, int(__VA_ARGS__)>, #name);
TORCHBLAME_DRIVER_FUNCTIONS(SAME)
TORCHBLAME_NVRTC_FUNCTIONS(SAME)
static_assert(kCapabilityMajor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(kCapabilityMinor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(kHostRegisterSupported == CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED);
static_assert(kPortableAndMapped == (CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP));
static_assert(kPortableAndMapped == (CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP));
static_assert(kRelaxedCapture == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(is_capture_result(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) &&
              is_capture_result(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD));
static_assert(kCompilationError == NVRTC_ERROR_COMPILATION);
static_assert(is_fatal_result(CUDA_ERROR_ASSERT) && is_fatal_result(CUDA_ERROR_LAUNCH_FAILED));
static_assert(is_fatal_result(CUDA_ERROR_ILLEGAL_ADDRESS) &&
              is_fatal_result(CUDA_ERROR_ILLEGAL_INSTRUCTION));
static_assert(!is_fatal_result(CUDA_ERROR_OUT_OF_MEMORY));
