#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string_view>

#include "torchblame/errors.h"

namespace torchblame {

enum class OnFail : std::uint8_t {
  Raise,  ///< Throws `CheckError`, and leaves the GPU usable.
  Trap,   ///< Also stops the work that is queued on the GPU, which ends its context.
  Warn,
};

/// Checks that every element of a bool tensor holds. On the CPU a failure is thrown at once. On
/// CUDA this does not wait: a later check, `backward` or `flush` throws it.
void check(const at::Tensor& condition, std::string_view message = {},
           OnFail on_fail = OnFail::Raise);

}  // namespace torchblame
