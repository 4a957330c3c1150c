#pragma once

#include <c10/util/FunctionRef.h>

#include "anomaly/findings/surveyor.h"

// Lets this thread's surveyor see the training, and delivers what it finds.
namespace torchblame::detail {

/// Calls `show` unless findings are off for this thread now. Whatever goes wrong in there only ends
/// the survey.
void survey(c10::function_ref<void(Surveyor&)> show);

/// Delivers what this thread's surveyor has found. That may throw a finding.
void deliver_surveyed();

/// Delivers the findings that have waited for the end of a scope.
void conclude_findings();

/// Empties the graph of this thread's survey, as the ops that run from now on would be missing from
/// it.
void drop_surveyed_ops();

/// Lets nothing that has been surveyed so far count in a later finding.
void forget_surveys();

}  // namespace torchblame::detail
