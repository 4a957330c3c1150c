#pragma once

#include "anomaly/base/frontend.h"
#include "bindings/cpython/interpreter.h"

// The dictionary behind `node.metadata`. torch's getter casts any metadata to its own class and
// reads a dictionary from it without a check, so each of our nodes has one at the same place. Nodes
// are made without the GIL, so that is one shared stand-in until somebody asks for it.

namespace torchblame::python {

/// Throws if torch's class is not laid out as we assume. This needs the GIL.
void verify_metadata_layout();

/// From now on, reading `node.metadata` first gives one of our nodes its dictionary. This needs the
/// GIL.
void make_metadata_on_demand();

/// Neither takes the GIL, unless the node has got a dictionary.
void attach_dict(detail::NodeSlots& slots);
void detach_dict(detail::NodeSlots& slots);

/// The node's own dictionary, which is made if need be. This needs the GIL.
py::handle own_dict(detail::NodeSlots& slots);

}  // namespace torchblame::python
