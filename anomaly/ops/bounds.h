#pragma once

#include <cstdint>

#include "anomaly/ops/call.h"
#include "anomaly/tensors/tensors.h"

// A scan also gives a tensor's largest magnitude. From that, most ops cannot reach the end of their
// dtype's range, and their results need no scan: only a bound, until the bounds grow too loose.

namespace torchblame::detail {

/// Below this size, a scan is cheaper than the bookkeeping.
inline constexpr std::size_t kMinBoundedBytes = 32768;

inline bool is_large(const at::Tensor& tensor) {
  const c10::StorageImpl* storage = storage_of(tensor);
  return storage != nullptr && tensor.is_cpu() &&
         !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides() &&
         storage->nbytes() >= kMinBoundedBytes;
}

/// Before an op that writes to one large tensor.
void recall_overwritten_bound(Call& call);

/// True if the operands' bounds prove a result finite. It then has a bound of its own.
bool is_bounded(const Call& call, const at::Tensor& result);

/// Takes a large result's bound from its scan.
void note_scan(const Call& call, const at::Tensor& result, const Scan& scan, bool is_of_part);

/// For a write that is not scanned.
void forget_bound(const void* storage);

/// For when ops have run unobserved.
void forget_bounds();

}  // namespace torchblame::detail
