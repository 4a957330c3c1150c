#pragma once

#include <span>

#include "anomaly/base/torch_compat.h"
#include "anomaly/record/compiled_call.h"

namespace torchblame::detail {

/// Shows this thread's survey the ops inside a compiled call that has just returned. The graph runs
/// again on tensors without values, which takes neither memory nor a device.
void survey_outline(const CompiledCall& call, std::span<const c10::IValue> inputs,
                    std::span<const at::Tensor> outputs, const Node* node);

/// Tells the survey that a tensor of an outline has become a NumPy array, which the result stands
/// for.
at::Tensor outline_of_array(const at::Tensor& tensor);

}  // namespace torchblame::detail
