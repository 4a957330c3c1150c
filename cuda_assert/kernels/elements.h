#pragma once

#include <span>

#include "anomaly/tensors/tensors.h"
#include "cuda_assert/kernels/kernel_abi.h"

namespace torchblame::detail {

/// Describes operands that broadcast to `sizes` for a kernel, with dimensions merged where the
/// row-major order allows. False if too many dimensions remain.
bool describe_elements(std::span<const Memory> operands, std::span<const std::int64_t> sizes,
                       abi::Shape& shape, abi::View* views);

/// Describes the real values of a floating-point tensor, in any order.
bool describe_values(const Memory& memory, abi::Shape& shape, abi::View& view);

}  // namespace torchblame::detail
