#pragma once

#include <span>

#include "anomaly/stacks/trace.h"

// Stacks of machine code, for programs with no Python.

namespace torchblame::detail {

/// Makes the native unwinder the source of all traces, unless there is a source already.
void use_native_frames();

/// Files, lines and names for return addresses, given innermost first. Inlined calls get frames.
Stack symbolize(std::span<void* const> addresses);

}  // namespace torchblame::detail
