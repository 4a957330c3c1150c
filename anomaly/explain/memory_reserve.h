#pragma once

// Address space that is set aside for the report, since there may be none left when it is needed.
// The reserve is never touched, and so takes no physical memory.
namespace torchblame::detail {

void set_reserve_aside();

/// Lets the process use the reserve until `restore_reserve`. Calls may nest, on any threads.
void lend_reserve();

/// Takes back what is left of it, so that the program has the room that it had before.
void restore_reserve();

}  // namespace torchblame::detail
