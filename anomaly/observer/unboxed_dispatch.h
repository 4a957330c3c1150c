#pragma once

#include <ATen/core/boxing/KernelFunction.h>
#include <ATen/core/operator_name.h>

#include <optional>
#include <vector>

#include "anomaly/ops/op_info.h"

namespace torchblame::detail {

/// A kernel that needs no boxing, if the op is common enough to have one.
std::optional<c10::KernelFunction> unboxed_kernel(const c10::OperatorName& name, const OpInfo& op);

std::vector<c10::OperatorName> unboxed_ops();

}  // namespace torchblame::detail
