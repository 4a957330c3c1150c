#pragma once

#include "exceptions/report/diagnosis.h"
#include "torchblame/anomaly.h"

// The frontend of a C++ program. It knows what the `Step` guards of this thread were given.

namespace torchblame::detail {

void open_native_step(const torch::nn::Module* model, std::optional<std::int64_t> index,
                      Step::Batch batch);
void close_native_step();

/// Adds the module calls on `stack`. Native frames do not tell which module they run, so the blamed
/// module is taken from the parameter among the failing op's operands.
void add_native_module_calls(Diagnosis& diagnosis, Frames stack);

}  // namespace torchblame::detail
