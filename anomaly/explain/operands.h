#pragma once

#include <span>

#include "anomaly/base/batch.h"
#include "anomaly/graph/nodes.h"
#include "anomaly/tensors/form.h"
#include "exceptions/report/diagnosis.h"

// Says where the operands that torch has rejected come from.

namespace torchblame::detail {

/// An operand that was rejected, as the call saw it.
struct Rejected {
  Offender offender;
  SeenTensor seen;
};

/// Adds the offenders, likeliest first, with the lines that they come from.
void add_offenders(Diagnosis& diagnosis, std::vector<Rejected> rejected);

/// Adds the inputs of `grad` that the graph of its output does not reach.
void add_unused_inputs(Diagnosis& diagnosis, const BackwardRequest& request);

/// Says which samples of `batch` a bad index may belong to.
void add_samples_of_index(Diagnosis& diagnosis, const Batch& batch,
                          std::span<const std::int64_t> shape,
                          std::span<const std::int64_t> position);

}  // namespace torchblame::detail
