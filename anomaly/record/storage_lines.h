#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "anomaly/ops/call.h"
#include "exceptions/report/death.h"

// The lines that run no op, and that can leave a tensor in a state on which a kernel crashes.

namespace torchblame::detail {

/// The running line would be the cause if a tensor in this storage turned out to have the flaw.
void note_possible_cause(const c10::StorageImpl& storage, Flaw flaw);
Trace possible_cause_of(const c10::StorageImpl& storage, Flaw flaw);

/// The sparse result of an op has its indices from the same line as its sparse operand.
[[gnu::cold]] void carry_causes_over(const Call& call);

/// One of the tensors that say where the values of a sparse tensor lie.
struct SparseIndices {
  at::Tensor indices;
  /// The indices must be below these sizes. If there are several, each is for one row of them.
  std::vector<std::int64_t> limits;
};

/// The result is empty for a tensor that is not sparse.
std::vector<SparseIndices> sparse_indices_of(const at::Tensor& tensor);

}  // namespace torchblame::detail
