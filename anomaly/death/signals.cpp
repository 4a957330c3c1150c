#include "anomaly/death/signals.h"

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <charconv>
#include <csignal>
#include <tuple>

#include "anomaly/base/own_record.h"
#include "anomaly/base/process_end.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/death/examination.h"
#include "anomaly/death/helpers.h"
#include "anomaly/death/native_crash.h"

namespace torchblame::detail {
namespace {

constexpr std::array kFatalSignals{SIGSEGV, SIGBUS, SIGABRT, SIGFPE, SIGILL};
constexpr double kSecondsForExamination = 2;
constexpr double kSecondsForDeath = 4.5;

struct DeathReader {
  std::vector<std::string> words;
  std::vector<const char*> arguments;
  pid_t first_process = 0;
};

// The dying thread asks another, which waits in this same handler, to examine itself.
struct Summons {
  std::atomic<pid_t> thread{0};
  bool has_started_op = false;
  double deadline = 0;
};

std::array<struct sigaction, NSIG> earlier_actions{};
const DeathReader* death_reader = nullptr;
std::atomic<pid_t> dying_thread{0};
Summons summons;

[[maybe_unused]] const bool outlives_parent = on_fork([] { dying_thread = 0; });

void on_fatal_signal(int signal, siginfo_t* info, void* context);

void install_handler(int signal) {
  struct sigaction action = {};
  action.sa_sigaction = on_fatal_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART;
  sigfillset(&action.sa_mask);
  sigaction(signal, &action, nullptr);
}

// The signal waits until the handler has returned, so a core file shows the crash itself.
void pass_on(int signal, siginfo_t* info) {
  sigaction(signal, &earlier_actions.at(signal), nullptr);
  if (syscall(SYS_rt_tgsigqueueinfo, getpid(), thread_id(), signal, info) != 0)
    syscall(SYS_tgkill, getpid(), thread_id(), signal);
}

// Unwatched, they would have stopped at once. They could now save a checkpoint, or exit with 0.
void stop_other_threads(int signal) {
  install_handler(signal);
  const int tasks = open("/proc/self/task", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  alignas(dirent64) static std::array<char, 8192> entries;
  for (long size = 0;
       (size = syscall(SYS_getdents64, tasks, entries.data(), entries.size())) > 0;) {
    for (long offset = 0; offset < size;) {
      const auto& entry = *reinterpret_cast<const dirent64*>(entries.data() + offset);
      const std::string_view name = static_cast<const char*>(entry.d_name);
      pid_t thread = 0;
      std::from_chars(name.data(), name.data() + name.size(), thread);
      if (thread != 0 && thread != thread_id()) syscall(SYS_tgkill, getpid(), thread, signal);
      offset += entry.d_reclen;
    }
  }
  close(tasks);
}

// The wait ends only if an earlier handler lets the process live after all.
void wait_for_death() {
  for (const double end = record_time() + kSecondsForDeath + 1; record_time() < end;
       sleep_briefly()) {
    if (summons.thread != thread_id()) continue;
    examine_bystander(summons.has_started_op, summons.deadline);
    summons.thread = 0;
  }
}

void examine_thread(pid_t thread, bool has_started_op, double deadline) {
  if (thread == thread_id()) return examine_bystander(has_started_op, deadline);
  summons.has_started_op = has_started_op;
  summons.deadline = deadline;
  summons.thread = thread;
  while (summons.thread != 0 && record_time() < deadline) sleep_briefly();
}

pid_t training_thread_of(const ProcessRecord& record) {
  const pid_t thread = record.training_thread;
  return thread != 0 && syscall(SYS_tgkill, getpid(), thread, 0) == 0 ? thread : getpid();
}

// The result is 0 unless exactly one thread is running an op.
pid_t only_thread_in_op(const ProcessRecord& record) {
  const auto is_in_op = [](const RecordedThread& each) { return each.op[0] != '\0'; };
  return std::ranges::count_if(record.threads, is_in_op) == 1
             ? std::ranges::find_if(record.threads, is_in_op)->id
             : 0;
}

Sender sender_of(const siginfo_t& info) {
  if (info.si_code > 0) return info.si_signo == SIGTERM ? Sender::OtherProcess : Sender::Fault;
  if (info.si_pid != getpid()) return Sender::OtherProcess;
  return info.si_code == SI_TKILL ? Sender::OwnThread : Sender::OtherThread;
}

void examine_death(ProcessRecord& record, const siginfo_t& info, const void* context) {
  RecordedSignal& signal = record.signal;
  const double deadline = signal.time + kSecondsForExamination;
  if (signal.number == SIGTERM || signal.sender == Sender::OtherProcess)
    return examine_thread(training_thread_of(record), false, deadline);
  if (signal.sender == Sender::Fault && info.si_code != SI_KERNEL &&
      (signal.number == SIGSEGV || signal.number == SIGBUS)) {
    signal.address = reinterpret_cast<std::uintptr_t>(info.si_addr);
    signal.has_address = true;
  }
  examine_crash(context, deadline);
  record_mapping(signal);
  if (signal.sender == Sender::OtherThread) {
    signal.is_of_crash = false;
    signal.native_frames.clear();
  }
  const bool has_line =
      !signal.running.frames.items().empty() || !signal.forward.frames.items().empty();
  if (has_line) return;
  const pid_t starter = signal.is_of_crash && signal.is_parallel ? only_thread_in_op(record) : 0;
  const pid_t thread = starter != 0 ? starter : training_thread_of(record);
  if (thread != thread_id()) examine_thread(thread, starter != 0, deadline);
}

bool is_reader_due(const ProcessRecord& record) {
  return death_reader != nullptr &&
         (record.is_first_process || (kill(death_reader->first_process, 0) != 0 && errno == ESRCH));
}

void report_death(ProcessRecord& record, const siginfo_t& info, const void* context) {
  // Pools and launchers end their idle children with SIGTERM as a matter of course.
  if (info.si_signo == SIGTERM && !record.is_first_process && record.training_thread == 0 &&
      !record.has_job)
    return remove_own_record();
  RecordedSignal& signal = record.signal;
  signal.time = record_time();
  signal.sender = sender_of(info);
  signal.sending_process = info.si_code <= 0 ? info.si_pid : 0;
  signal.number = info.si_signo;
  stop_other_threads(signal.number);
  examine_death(record, info, context);
  if (is_reader_due(record) &&
      !run_program(death_reader->arguments.data(), signal.time + kSecondsForDeath)) {
    constexpr std::string_view kHint =
        "torchblame: a signal ends this process; see torchblame --last\n";
    pollfd screen{.fd = STDERR_FILENO, .events = POLLOUT};
    if (poll(&screen, 1, 0) == 1 && screen.revents == POLLOUT)
      std::ignore = write(STDERR_FILENO, kHint.data(), kHint.size());
  }
}

void on_fatal_signal(int signal, siginfo_t* given, void* context) {
  const int interrupted_errno = errno;
  siginfo_t info = info_of(signal, given, on_fatal_signal);
  ProcessRecord* record = own_record();
  pid_t first = 0;
  // The kernel lets no sender end the first process of a container, whose action is the default.
  if (getpid() == 1 && dying_thread == 0 && sender_of(info) == Sender::OtherProcess) return;
  const bool is_recorded = record != nullptr && record->process == getpid();
  if (is_recorded && dying_thread.compare_exchange_strong(first, thread_id()))
    report_death(*record, info, context);
  if (first != 0 && first != thread_id()) {
    wait_for_death();
  } else {
    pass_on(signal, &info);
  }
  errno = interrupted_errno;
}

const void* library_of(const void* address) {
  Dl_info found{};
  return dladdr(address, &found) != 0 ? found.dli_fbase : nullptr;
}

}  // namespace

void set_death_reader(const std::vector<std::string>& command, int first_process) {
  auto& reader = immortal<DeathReader>() = {command, {}, first_process};
  for (const std::string& word : reader.words) reader.arguments.push_back(word.c_str());
  reader.arguments.insert(reader.arguments.end(), {own_record_path(), nullptr});
  death_reader = command.empty() ? nullptr : &reader;
}

void take_fatal_signals(const void* in_front_of) {
  if (own_record() == nullptr || dying_thread != 0) return;
  for (const int signal : kFatalSignals) {
    struct sigaction action = {};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler != SIG_DFL &&
        (in_front_of == nullptr || action.sa_handler == SIG_IGN ||
         library_of(reinterpret_cast<void*>(action.sa_handler)) != library_of(in_front_of)))
      continue;
    earlier_actions.at(signal) = action;
    install_handler(signal);
  }
  end_on_sigterm_with(on_fatal_signal);
}

}  // namespace torchblame::detail
