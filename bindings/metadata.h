#pragma once

#include "anomaly/base/frontend.h"

// The dictionary behind `node.metadata`. torch's getter casts any metadata to its own class and
// reads that without a check, so each of our nodes carries one at the same place.

namespace torchblame::python {

/// Throws if torch's class is not laid out as we assume. Needs the GIL.
void verify_metadata_layout();

void attach_dict(detail::NodeSlots& slots);
void detach_dict(detail::NodeSlots& slots);

}  // namespace torchblame::python
