#pragma once

#include <exception>

#include "anomaly/session/backward.h"

// Gives reports to the exceptions of a C++ program.

namespace torchblame::detail {

/// Keeps throw sites, and takes traces from machine code, in a program with no Python.
void trace_native_errors();

void explain_native_error_in_flight() noexcept;
void explain_native_backward_error(const std::exception& error, const BackwardCall& call) noexcept;

}  // namespace torchblame::detail
