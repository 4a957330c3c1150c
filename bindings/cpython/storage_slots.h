#pragma once

namespace torchblame::python {

/// Lets us see the calls that run no op, and that can leave a tensor on which a kernel crashes.
void wrap_storage_slots();

}  // namespace torchblame::python
