#pragma once

#include <span>
#include <string>

#include "anomaly/stacks/trace.h"

// Turns stacks into files and lines without the GIL, for a process that is dying or stuck.

namespace torchblame::detail {

/// These two take no lock and allocate nothing. The result is the innermost module, if that is
/// known to be alive.
const void* record_stack(const Trace& stack, RecordedStack& into);
const void* record_running_stack(RecordedStack& into);

/// `frames` come innermost first.
Sketch sketch_of(FrameSource& source, std::span<const RawFrame> frames);
Sketch sketch_of(const Trace& stack);

/// The text has a line for each frame that can be blamed, innermost first.
std::string sketch_text(const Trace& stack);

}  // namespace torchblame::detail
