#pragma once

#include <optional>
#include <string>

#include "anomaly/provenance/origin.h"

// From where an op ran to the line that a report shows.

namespace torchblame::detail {

/// Blames the line responsible for an op, and sets the phase, the step and the rank.
void blame_context(Report& report, const Context& context);

/// Blames work in a backward pass: a line of the user's that `running` shows inside it, or else
/// the forward line of the node.
void blame_backward(Report& report, Frames running, const Stack& forward);

Place place_of(const Context& context, std::string label);

/// The stack that made a node. One that backward made, with no line of the user's involved, has
/// that of its parent: always under checkpointing, and in double backward if `through_parents`.
Stack forward_stack(const Lineage& node, bool through_parents);

/// Says that the node at fault has no trace, and how to get one.
void note_missing_trace(Report& report);

/// " (step 41)", " (rank 1, step 41)" or nothing.
std::string position_text(const Blame& blame);

}  // namespace torchblame::detail
