#pragma once

#include "anomaly/stacks/context.h"
#include "exceptions/report/diagnosis.h"

// From where an op ran to the line that a report shows.

namespace torchblame::detail {

/// Blames the line responsible for an op, and sets the phase and the step.
void blame_context(Diagnosis& diagnosis, const Context& context);

/// Blames a line of compiled code as it was traced, for a call of that code from `live`.
void blame_traced_line(Diagnosis& diagnosis, const Blame& traced, Frames live);

/// Blames the line that a stack is running, in whichever phase.
void blame_running_line(Diagnosis& diagnosis, Frames stack);

Place place_of(const Context& context);

/// The stack that made a node. One that backward made, with no line of the user's involved, has
/// that of its parent: always under checkpointing, and in double backward if `through_parents`.
Stack forward_stack(const Lineage& node, bool through_parents);

}  // namespace torchblame::detail
