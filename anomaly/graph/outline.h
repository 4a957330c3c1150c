#pragma once

#include <span>

#include "anomaly/record/compiled_call.h"

namespace torchblame::detail {

/// Shows this thread's survey the ops inside a compiled call that has just returned. The graph runs
/// again on tensors without values, which takes neither memory nor a device.
void survey_outline(const CompiledCall& call, std::span<const c10::IValue> inputs,
                    std::span<const at::Tensor> outputs);

}  // namespace torchblame::detail
