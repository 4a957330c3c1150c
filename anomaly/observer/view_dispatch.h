#pragma once

#include "anomaly/observer/op_list.h"

namespace torchblame::detail {

/// True for an op that only makes views, or gives a tensor a storage.
bool is_recorded_view(const c10::OperatorName& name);

/// The kernel of such an op, which records what it has made and scans nothing.
std::optional<c10::KernelFunction> view_kernel(const c10::OperatorName& name, const OpInfo& op);

}  // namespace torchblame::detail
