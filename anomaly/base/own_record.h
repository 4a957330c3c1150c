#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "exceptions/report/process_record.h"

// This process's record: a mapped file that says how far it had come, even after SIGKILL.

namespace torchblame::detail {

/// Makes the file and maps it. The result is false if that cannot be done safely at this path.
bool open_own_record(const std::string& path, std::string_view about, bool is_first_process);

/// Removes the file, as the process ends well. This is safe in a signal's handler.
void remove_own_record();

/// The result is null in a process that has none, as a forked child has until it opens its own.
ProcessRecord* own_record();
const char* own_record_path();

/// The part of the record that is about hangs is null until it has been added, which may fail.
JobRecord* own_job();
JobRecord* add_own_job();

/// Gives this thread an entry in the record, and a stack for the handlers of signals.
RecordedThread* add_recorded_thread();
void remove_recorded_thread(RecordedThread& entry);

/// The kernel's number for this thread. glibc has `gettid` only from 2.30 on.
std::int32_t thread_id();

/// The record's clock is coarse, and so costs no system call.
double record_time();

/// Notes that the process is still at work.
void note_activity(ProcessRecord& record);

}  // namespace torchblame::detail
