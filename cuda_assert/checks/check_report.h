#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <string>

#include "anomaly/ops/check_info.h"
#include "exceptions/report/diagnosis.h"

namespace torchblame::detail {

CheckInfo describe_check(const CheckRequest& request, std::span<const at::Tensor> checked,
                         c10::IntArrayRef shape);

Diagnosis explain_check(const CheckInfo& check, const CheckFailure& failure);

/// The same in a few lines, for a process that is aborting. It takes no lock, not even the GIL.
std::string sketch_check(const CheckInfo& check, const CheckFailure& failure);

/// Throws or warns, for a check that was made on the spot.
void deliver_now(const CheckInfo& check, const CheckFailure& failure);

}  // namespace torchblame::detail
