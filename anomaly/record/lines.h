#pragma once

#include "anomaly/base/thread_state.h"
#include "anomaly/stacks/trace.h"

// Counts in a rank's record how often an op on one line was followed by one on another. That shows
// afterwards how often each branch was taken.

namespace torchblame::detail {

/// These enter a stack into the record if it is new. The result is 0 if there is no room for it.
LineId line_of(const Trace& stack);
LineId line_of(const Sketch& stack);

/// Makes this thread the one whose lines are counted, and at which the watchdog looks.
void follow_this_thread();
/// The result is for `FrameSource::look_at_thread`.
const void* followed_thread();

/// This is for a thread that `counts_lines`. `op` tells one kind of op from another, and one that
/// `is_test` gives the program a number.
void count_line(const Trace& stack, const void* op = nullptr, bool is_test = false);

/// A loader has given the running line a batch. That counts as a line of its own, inside that one.
void count_batch();

/// The record's job has been emptied.
void forget_lines();

}  // namespace torchblame::detail
