// What a predicate's source may use, alike under NVRTC and the host's compiler.

#ifdef TORCHBLAME_ON_HOST
#define __device__
#define __host__
#endif

#ifdef __CUDACC_RTC__
namespace std {
using int32_t = int;
using int64_t = long long;
using ::abs, ::ceil, ::cos, ::exp, ::fabs, ::floor, ::fmax, ::fmin, ::fmod, ::isfinite, ::isinf,
    ::isnan, ::log, ::max, ::min, ::pow, ::round, ::signbit, ::sin, ::sqrt, ::tanh, ::trunc;
}  // namespace std
using std::int32_t, std::int64_t;
#else
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <algorithm>
#ifndef __CUDACC__
using std::max, std::min;
#endif
#endif
