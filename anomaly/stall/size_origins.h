#pragma once

namespace torchblame::detail {

/// Notes in a rank's record which line has given the operand of its latest call each of its sizes.
/// This takes milliseconds, and no GIL.
void record_size_origins();

}  // namespace torchblame::detail
