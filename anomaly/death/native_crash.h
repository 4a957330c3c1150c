#pragma once

#include <cstdint>

#include "exceptions/report/process_record.h"

// What machine code was doing when a signal came.

namespace torchblame::detail {

/// Writes down the native frames, and what they show of the signal's sender and of a fault that
/// `faulthandler` has passed on as a plain signal.
/// This needs the stack of the handler, and is only for a copy of the process.
void record_native_frames(RecordedSignal& signal, const void* context);

/// Writes down the message of a C++ exception in flight. This too is only for a copy.
void record_uncaught_exception(RecordedSignal& signal);

/// Looks up what is mapped at the address of the fault. This is safe in a handler.
void record_mapping(RecordedSignal& signal);

}  // namespace torchblame::detail
