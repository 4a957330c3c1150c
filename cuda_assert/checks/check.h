#pragma once

#include "cuda_assert/checks/check_report.h"

namespace torchblame::detail {

/// True if the condition is on the CPU and plainly holds: then there is nothing else to do.
bool holds_at_once(const at::Tensor& condition);

void run_check(const at::Tensor& condition, const CheckRequest& request);

/// Raises for a size or a number of an exported program that lies outside its range.
void fail_range_check(const CheckRequest& request, RangeFacts range);

/// A strided copy on the CPU, made without the observer, for a check that must wait.
at::Tensor plain_cpu_copy(const at::Tensor& tensor);

}  // namespace torchblame::detail
