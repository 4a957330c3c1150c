#pragma once

#include <vector>
#include "anomaly/base/thread_state.h"
#include "anomaly/makers/making.h"
#include "anomaly/ops/call.h"

// Writes down what each op outside backward has made, and from what. Nothing is looked up until an
// operand is rejected, and no tensor is kept alive.

namespace torchblame::detail {

/// Records each result of a call that has run.
void note_making(const Call& call);

/// Records a view of `base`. Several views of one form are recorded once, and are not told apart.
void note_view(const OpInfo& op, const at::Tensor& base, std::span<const at::Tensor> views);

/// Records that the running line has given a tensor its storage, or its role, from no known
/// operand.
void note_source(const OpInfo& op, const at::Tensor& tensor, Act act);

/// Lets go of the storages that have just died, as the op that is about to run may want their space
/// for a large result.
void sweep_before_op(ThreadState& thread);

/// Copies of all the makings that are known, in no order. Some may be there twice.
std::vector<Making> known_makings();

}  // namespace torchblame::detail
