#pragma once

#include "anomaly/stacks/trace.h"

namespace torchblame::python {

/// This needs the GIL, and must come before the first look.
void prepare_looks_at_threads();

/// See `FrameSource::look_at_thread`. `thread` is a `PyThreadState`.
detail::ThreadSketch look_at_other_thread(detail::FrameSource& source, const void* thread);

}  // namespace torchblame::python
