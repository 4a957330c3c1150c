#include "anomaly/base/own_record.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>
#include <csignal>
#include <ctime>

#include "anomaly/base/shared_state.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kSignalStackBytes = 128 << 10;

// Threads keep pointers into the mapping, so it is never taken away, but only replaced.
void* mapping = nullptr;
std::atomic<ProcessRecord*> opened{nullptr};
std::array<char, PATH_MAX> opened_path{};
thread_local void* signal_stack = nullptr;

// A write to a mapped file can fail with SIGBUS on a network, or where each write needs new blocks.
bool writes_in_place(int descriptor) {
  constexpr std::int64_t kXfs = 0x58465342;  // Older kernels' headers lack this one.
  struct statfs status = {};
  return fstatfs(descriptor, &status) == 0 &&
         std::ranges::count(std::array<std::int64_t, 5>{EXT4_SUPER_MAGIC, kXfs, TMPFS_MAGIC,
                                                        OVERLAYFS_SUPER_MAGIC, F2FS_SUPER_MAGIC},
                            static_cast<std::int64_t>(status.f_type)) > 0;
}

bool map(int descriptor, int flags) {
  void* const place = mmap(mapping, sizeof(ProcessRecord), PROT_READ | PROT_WRITE,
                           flags | (mapping == nullptr ? 0 : MAP_FIXED), descriptor, 0);
  if (place != MAP_FAILED) mapping = place;
  return place != MAP_FAILED;
}

void leave_to_parent() {
  opened = nullptr;
  if (mapping != nullptr) map(-1, MAP_PRIVATE | MAP_ANONYMOUS);
}

[[maybe_unused]] const bool leaves_record_to_parent = on_fork(leave_to_parent);

// This runs after the destructors of all libraries' statics, in which a process may still crash.
[[gnu::destructor]] void remove_at_exit() {
  remove_own_record();
}

// A handler can run after a stack has overflowed only on another stack.
void add_signal_stack() {
  stack_t stack{};
  if (sigaltstack(nullptr, &stack) != 0 || (stack.ss_flags & SS_DISABLE) == 0) return;
  stack = {.ss_sp = mmap(nullptr, kSignalStackBytes, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0),
           .ss_size = kSignalStackBytes};
  if (stack.ss_sp != MAP_FAILED && sigaltstack(&stack, nullptr) == 0) signal_stack = stack.ss_sp;
}

// Whoever has put another stack in the place of ours may yet put ours back.
void remove_signal_stack() {
  stack_t stack{};
  const stack_t none{.ss_flags = SS_DISABLE};
  if (signal_stack != nullptr && sigaltstack(nullptr, &stack) == 0 && stack.ss_sp == signal_stack &&
      sigaltstack(&none, nullptr) == 0)
    munmap(std::exchange(signal_stack, nullptr), kSignalStackBytes);
}

}  // namespace

bool open_own_record(const std::string& path, std::string_view about, bool is_first_process) {
  if (path.size() >= opened_path.size() ||
      about.size() > decltype(ProcessRecord::about)::capacity())
    return false;
  const int descriptor = open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (descriptor < 0) return false;
  const bool is_mapped = writes_in_place(descriptor) &&
                         posix_fallocate(descriptor, 0, kShortRecordBytes) == 0 &&
                         map(descriptor, MAP_SHARED);
  close(descriptor);
  if (!is_mapped) {
    unlink(path.c_str());
    return false;
  }
  opened_path.at(path.copy(opened_path.data(), path.size())) = '\0';
  auto* record = static_cast<ProcessRecord*>(mapping);
  record->process = getpid();
  record->is_first_process = is_first_process;
  record->about.set(about);
  record->active_at = record_time();
  record->format = ProcessRecord::kFormat;
  opened = record;
  return true;
}

void remove_own_record() {
  // The child of a `vfork` shares our memory, and must leave it as it is.
  if (const ProcessRecord* record = opened; record == nullptr || record->process != getpid())
    return;
  opened = nullptr;
  unlink(opened_path.data());
}

ProcessRecord* own_record() {
  return opened.load(std::memory_order_acquire);
}

JobRecord* own_job() {
  ProcessRecord* record = own_record();
  return record != nullptr && record->has_job ? &record->job : nullptr;
}

JobRecord* add_own_job() {
  ProcessRecord* record = own_record();
  if (record == nullptr || record->has_job) return own_job();
  const int descriptor = open(opened_path.data(), O_RDWR | O_NOFOLLOW | O_CLOEXEC);
  if (descriptor < 0) return nullptr;
  record->has_job = posix_fallocate(descriptor, 0, sizeof(ProcessRecord)) == 0;
  close(descriptor);
  return own_job();
}

const char* own_record_path() {
  return opened_path.data();
}

RecordedThread* add_recorded_thread() {
  ProcessRecord* record = own_record();
  if (record == nullptr) return nullptr;
  for (RecordedThread& entry : record->threads) {
    std::int32_t free = 0;
    if (!std::atomic_ref(entry.id).compare_exchange_strong(free, thread_id())) continue;
    add_signal_stack();
    return &entry;
  }
  return nullptr;
}

void remove_recorded_thread(RecordedThread& entry) {
  if (entry.id != thread_id()) return;  // The entry was this thread's in a parent.
  remove_signal_stack();
  entry.op[0] = '\0';
  entry.is_fetching = false;
  std::atomic_ref(entry.id) = 0;
}

std::int32_t thread_id() {
  return static_cast<std::int32_t>(syscall(SYS_gettid));
}

double record_time() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return static_cast<double>(now.tv_sec) + (1e-9 * static_cast<double>(now.tv_nsec));
}

void note_activity(ProcessRecord& record) {
  const double now = record_time();
  if (now == record.active_at) return;  // Threads would otherwise contend for the line.
  // The start of a program has pauses that say nothing about its training.
  if (record.backward_calls > 1 || record.is_worker)
    record.longest_pause = std::max(record.longest_pause, now - record.active_at);
  record.active_at = now;
}

}  // namespace torchblame::detail
