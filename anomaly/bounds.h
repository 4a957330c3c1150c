#pragma once

#include <cstdint>

#include "anomaly/call.h"
#include "anomaly/tensors.h"

// A scan also gives a tensor's largest magnitude. From that, most ops cannot reach the end of their
// dtype's range, and their results need no scan: only a bound, until the bounds grow too loose.

namespace torchblame::detail {

/// Below this size, a scan is cheaper than the bookkeeping.
inline constexpr std::size_t kMinBoundedBytes = 32768;

/// The kinds in a large result on the CPU, without reading it if its operands' bounds allow.
Kinds bound_or_scan(const Call& call, const Memory& result);

/// For a write that is not scanned.
void forget_bound(const void* storage);

/// For when ops have run unobserved.
void forget_bounds();

}  // namespace torchblame::detail
