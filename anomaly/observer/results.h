#pragma once

#include <span>

#include "anomaly/ops/call.h"

namespace torchblame::detail {

/// An op is about to overwrite its operands, whose marks must then speak for what they held. This
/// drops those that an earlier write of a part has made wrong.
[[gnu::noinline, gnu::cold]] void confirm_marks_of_targets(const Call& call);

/// Scans some of a call's results, of any size, and updates their marks. Those on a GPU are left
/// to the journal.
void scan_results(const Call& call, std::span<const Operand> results);

/// Has `tell` called with each result on the CPU that holds a NaN, unless its op is part of a
/// backward pass or of an optimizer's step.
using NanListener = void (*)(const OpInfo& op, const at::Tensor& result, bool is_in_place);
void on_nan_result(NanListener tell);

/// A collective is about to send its operands. A value in them that no op has read is this rank's
/// own.
[[gnu::cold]] void mark_sent_values(const Call& call);

/// Takes note of a call that tests, repairs or reads its operands, if they may not be finite.
[[gnu::noinline]] void observe_look(const Call& call);

}  // namespace torchblame::detail
