#pragma once

#include <span>

#include "anomaly/stacks/trace.h"

// A trace must keep its code objects, but a reference cannot be counted without the GIL. So one is
// only promised, and is taken when the GIL is next held: at the latest when the code would
// otherwise die.

namespace torchblame::python {

/// Keeps the code of frames that are running alive, without the GIL.
void keep_code(std::span<const detail::KeptFrame> frames);

/// Lets it go again. This needs the GIL.
void release_code(std::span<const detail::KeptFrame> frames);

/// Takes the references that `keep_code` has promised. This needs the GIL.
void take_promised_references();

/// From now on a code object that is about to die takes them first. This needs the GIL.
void guard_dying_code();

}  // namespace torchblame::python
