#pragma once

#include <span>

// The short-lived processes to which a signal's handler leaves all that could crash or hang. Each
// function here is safe in a handler, and returns by its deadline, which is a `record_time`.

namespace torchblame::detail {

/// One part of the work of a copy. A crash or a hang in it costs only what it has yet to write.
struct Stage {
  void (*run)();
  bool is_on_own_stack = true;  ///< Only a stage that unwinds needs the thread's.
};

/// Runs the stages in a frozen copy of this process that has only the calling thread. The copy
/// shares nothing that it writes to, except the process's record.
void run_in_copy(std::span<const Stage> stages, double deadline);

/// Runs a program, whose arguments end with null. The result is true if it has succeeded.
bool run_program(const char* const* arguments, double deadline);

void sleep_briefly();

}  // namespace torchblame::detail
