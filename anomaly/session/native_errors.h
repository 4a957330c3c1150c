#pragma once

#include <exception>
#include <optional>

#include "exceptions/frames.h"

// A destructor cannot see the exception that unwinds it. But every `c10::Error` asks a hook for its
// backtrace, and prints that lazily: ours keeps the stack, and can take a report afterwards.

namespace torchblame::detail {

class BackwardCall;

/// Installs the hook, and native traces, in a program with no Python.
void trace_native_errors();

/// Installs the hook in a Python program, for `native_frames_of_last_error`.
void keep_native_frames();

/// The machine code between Python and this thread's latest `c10::Error`, and the Python stack at
/// that moment.
struct NativeFrames {
  Stack native;
  Stack python;
};
std::optional<NativeFrames> native_frames_of_last_error();

/// Lets the latest error's innermost frame have the file and line that torch recorded.
void note_throw_site(const std::exception& error);

void explain_native_error_in_flight() noexcept;
void explain_native_backward_error(const std::exception& error, const BackwardCall& call) noexcept;

}  // namespace torchblame::detail
