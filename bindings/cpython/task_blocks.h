#pragma once

#include <memory>

#include "anomaly/base/blocks.h"
#include "bindings/cpython/interpreter.h"

// `step` and `ignore` are kept in a context variable, which follows an asyncio task or a greenlet.

namespace torchblame::python {

/// Makes the core look for blocks in the context of the running task.
void use_task_blocks();

/// The blocks that the running task has opened or inherited, some of which may have closed. It
/// needs no GIL, and the result is valid until this thread next runs Python.
const detail::Blocks* task_blocks();

/// Adds a block to those of the running task, and of the tasks that it starts from now on.
void add_task_block(const std::shared_ptr<detail::Block>& block);

}  // namespace torchblame::python
