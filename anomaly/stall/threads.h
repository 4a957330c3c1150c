#pragma once

#include <functional>

namespace torchblame::detail {

/// Runs `work` on a new thread that gets no signal, and for which nothing waits. An error in it is
/// counted as ours. The result is false if there is no such thread to be had.
bool start_quiet_thread(std::function<void()> work);

}  // namespace torchblame::detail
