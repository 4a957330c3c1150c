#pragma once

#include <string>
#include <vector>

#include "anomaly/base/frontend.h"
#include "anomaly/observer/op_failure.h"

// What the C++ `Step` guards of this thread know.

namespace torchblame::detail {

struct NamedState {
  StateTensor state;
  std::string path;
};

/// The parameters and buffers of the innermost step's model.
std::vector<NamedState> native_step_state();

/// Adds the module call frames and the batch. Native frames do not tell which module they run, so
/// that is taken from the parameter among the failing op's `operands`, if given.
void add_native_step_context(Report& report, Frames stack, const OpFacts* operands);

}  // namespace torchblame::detail
