#pragma once

#include <functional>

#include "cuda_assert/checks/check_report.h"
#include "cuda_assert/driver/device.h"

namespace torchblame::detail {

/// Picks or loads the kernel. It is told whether a graph is being captured.
using KernelChoice = std::function<Kernel(const Device&, bool is_capturing)>;

/// Launches a check on the current stream of its device, with `launch` inside `args` filled in.
/// If our own GPU path fails, this warns once and returns false.
bool launch_check(CheckInfo check, const KernelChoice& choose, abi::Index elements,
                  abi::Launch& launch, void* args);

bool launch_condition(const CheckInfo& check, const Memory& condition);
bool launch_predicate(const CheckInfo& check, const PredicateProgram& program,
                      std::span<const Memory> operands);

/// Launches a check that each value of `tensor` is finite.
bool launch_finite_check(const at::Tensor& tensor, const Memory& memory);

}  // namespace torchblame::detail
