#pragma once

#include <string>
#include <vector>

#include "anomaly/base/frontend.h"
#include "anomaly/observer/op_failure.h"
#include "torchblame/anomaly.h"

// The frontend of a C++ program. It knows what the `Step` guards of this thread were given.

namespace torchblame::detail {

void open_native_step(const torch::nn::Module* model, std::optional<std::int64_t> index,
                      Step::Batch batch);
void close_native_step();

/// Adds the module call frames and the batch. Native frames do not tell which module they run, so
/// that is taken from the parameter among the failing op's `operands`, if given.
void add_native_step_context(Report& report, Frames stack, const OpFacts* operands);

}  // namespace torchblame::detail
