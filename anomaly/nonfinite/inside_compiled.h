#pragma once

#include <c10/util/FunctionRef.h>

#include <optional>
#include <span>
#include <vector>

#include "anomaly/nonfinite/origin.h"
#include "anomaly/record/compiled_call.h"

// Finds where inside a compiled graph a bad value was born, by running the graph again under the
// observer. That run counts only if it agrees with the first.

namespace torchblame::detail {

/// What is still known of one result of the first run.
struct FirstResult {
  at::Tensor values;  ///< The tensor is undefined if they are gone.
  std::optional<Kinds> kinds;
};

/// Each list has an item for each result of the first run, or none if nothing is known of them.
struct Repetition {
  std::vector<at::Tensor> results;
  std::vector<Origins> origins;
  /// This explains any value that has no origin in there.
  std::optional<SecondRunEnd> end;
};

/// `operands` has a tensor for each of the call's, which is undefined if the values are gone.
/// Unless they `are_originals`, a finite run says nothing about the compiler.
Repetition repeat_call(const CompiledCall& call, std::span<const at::Tensor> operands,
                       std::span<const FirstResult> first, bool are_originals = true);

/// Calls `run` inside a `SecondRun`, with what `KeptGraph::run` takes. The result is the reason if
/// that cannot be done, or if the run has been stopped.
std::optional<SecondRunEnd> with_second_run(
    const CompiledCall& call, std::span<const at::Tensor> operands,
    c10::function_ref<void(std::span<const c10::IValue>)> run,
    std::optional<SecondRunEnd> remark = {});

/// The values of a call's operands, as far as they are left.
std::vector<at::Tensor> living_operands(const CompiledCall& call);

}  // namespace torchblame::detail
