#pragma once

#include <chrono>
#include <csignal>

// Lets a process say what it still knows as it ends.

namespace torchblame::detail {

/// Turns an exit status of 0 into 1, for a failure that is found too late to be raised.
void fail_at_exit();

using SignalHandler = void (*)(int, siginfo_t*, void*);

/// What `handler` has been told of its signal. If its action has lost `SA_SIGINFO`, the kernel has
/// told it nothing, and the result names no sender and no address.
siginfo_t info_of(int signal, const siginfo_t* info, SignalHandler handler);

/// Lets `end` take the place of SIGTERM's default action. It must end the process by that signal.
void end_on_sigterm_with(SignalHandler end);

/// The program's language handles `signal` on its main thread, says what is left to say there, and
/// calls `terminate_now`.
void say_last_words_on(int signal);

/// From now on SIGTERM waits briefly for those words, unless the program handles it itself. A
/// process that has nothing to say never waits for its main thread.
void expect_last_words();

/// The program has set a handler of signals, and may have put the default in the place of ours.
void take_sigterm();

/// True once SIGTERM has come and is waiting.
bool is_terminating();

/// SIGTERM takes effect after this time, whatever the process is doing then.
void terminate_within(std::chrono::seconds time);
void terminate_now();

}  // namespace torchblame::detail
