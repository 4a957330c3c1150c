#pragma once

#include <span>

#include "anomaly/ops/check_info.h"
#include "anomaly/tensors/tensors.h"
#include "cuda_assert/kernels/kernel_abi.h"

namespace torchblame::detail {

/// Describes operands that broadcast to `sizes` for a kernel, with dimensions merged where the
/// row-major order allows. False if too many dimensions remain.
bool describe_elements(std::span<const Memory> operands, std::span<const std::int64_t> sizes,
                       abi::Shape& shape, abi::View* views);

/// Fills in all of a predicate's arguments but `launch`. It fails as `describe_elements` does.
bool describe_predicate(std::span<const Memory> operands, std::span<const std::int64_t> sizes,
                        std::span<const Keyword> keywords, abi::PredicateArgs& args);

/// Describes the real values of a floating-point tensor, in any order.
bool describe_values(const Memory& memory, abi::Shape& shape, abi::View& view);

}  // namespace torchblame::detail
