#pragma once

#include <string>
#include <vector>

// The handler of the signals that end a process. It has the death written into the process's
// record, and then lets the signal act as it would have.

namespace torchblame::detail {

/// `command` prints the report of the record whose path is added to it. It is run if the process is
/// the first of its run, or has outlived that.
void set_death_reader(const std::vector<std::string>& command, int first_process);

/// Takes each fatal signal whose action is the default. With `in_front_of`, it also takes those
/// whose handler lies in the same library as that address, and passes them on to it afterwards.
void take_fatal_signals(const void* in_front_of = nullptr);

}  // namespace torchblame::detail
