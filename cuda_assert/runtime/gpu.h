#pragma once

#include <functional>

#include "cuda_assert/checks/check_report.h"
#include "cuda_assert/driver/device.h"

// All cards of the process. A fault of ours here warns once, and the caller then works on the CPU.

namespace torchblame::detail {

/// Picks or loads the kernel. It is told whether a graph is being captured.
using KernelChoice = std::function<Kernel(const Device&, bool is_capturing)>;

/// Launches a check on the current stream of its device, with `launch` inside `args` filled in.
/// False if the GPU path is broken.
bool launch_check(CheckInfo check, const KernelChoice& choose, abi::Index elements,
                  abi::Launch& launch, void* args);

}  // namespace torchblame::detail
