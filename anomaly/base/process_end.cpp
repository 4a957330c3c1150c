#include "anomaly/base/process_end.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <ctime>

#include "anomaly/base/own_record.h"

namespace torchblame::detail {
namespace {

// A main thread that is stuck in a collective never comes to say anything.
constexpr timespec kWaitForMainThread{.tv_sec = 2};
// The main thread is asked again and again, as it may be in the middle of a report.
constexpr timespec kBetweenRequests{.tv_nsec = 50'000'000};

std::atomic<int> last_words_signal{0};
std::atomic<bool> has_last_words{false};
std::atomic<pid_t> terminating_process{0};
std::atomic<int> termination_timer{-1};
std::atomic<SignalHandler> end_by_sigterm{nullptr};
siginfo_t first_sigterm{};

struct sigaction action_of(int signal) {
  struct sigaction action = {};
  sigaction(signal, nullptr, &action);
  return action;
}

// A library that borrows a signal with `signal`, as NVRTC does, gives it back without its flags.
bool has_lost_flags(const struct sigaction& action, SignalHandler handler) {
  return action.sa_sigaction == handler && (action.sa_flags & SA_SIGINFO) == 0;
}

// A signal handler may make system calls, but may not use libc's timers.
int signal_main_thread_after(int signal, timespec delay, timespec interval) {
  sigevent event{};
  event.sigev_signo = signal;
  event.sigev_notify = signal == SIGTERM ? SIGEV_SIGNAL : SIGEV_THREAD_ID;
  event._sigev_un._tid = getpid();
  const itimerspec times{.it_interval = interval, .it_value = delay};
  int timer = -1;
  const bool is_set = syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &timer) == 0 &&
                      syscall(SYS_timer_settime, timer, 0, &times, nullptr) == 0;
  return is_set ? timer : -1;
}

bool ask_for_last_words() {
  const int request = last_words_signal;
  if (!has_last_words || request == 0 || action_of(request).sa_handler == SIG_DFL ||
      action_of(request).sa_handler == SIG_IGN)
    return false;
  termination_timer = signal_main_thread_after(SIGTERM, kWaitForMainThread, {});
  if (termination_timer < 0) return false;
  signal_main_thread_after(request, kBetweenRequests, kBetweenRequests);
  syscall(SYS_tgkill, getpid(), getpid(), request);
  return true;
}

void on_sigterm(int signal, siginfo_t* info, void* context) {
  // A library that has put its own handler in front of this one has other plans.
  if (action_of(SIGTERM).sa_sigaction != on_sigterm) return;
  const int interrupted_errno = errno;
  const bool is_first = terminating_process.exchange(getpid()) != getpid();
  if (is_first) first_sigterm = info_of(signal, info, on_sigterm);
  if (!is_first || !ask_for_last_words()) {
    if (const SignalHandler end = end_by_sigterm) {
      end(signal, &first_sigterm, context);
    } else {
      std::signal(SIGTERM, SIG_DFL);
      kill(getpid(), SIGTERM);
    }
  }
  errno = interrupted_errno;
}

}  // namespace

siginfo_t info_of(int signal, const siginfo_t* info, SignalHandler handler) {
  if (!has_lost_flags(action_of(signal), handler)) return *info;
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  siginfo_t known{};
  known.si_signo = signal;
  known.si_code = signal == SIGTERM ? SI_USER : SI_KERNEL;
  return known;
}

void fail_at_exit() {
  on_exit(
      [](int status, void* /*unused*/) {
        if (status != 0) return;
        std::fflush(nullptr);
        remove_own_record();
        _exit(1);
      },
      nullptr);
}

void say_last_words_on(int signal) {
  last_words_signal = signal;
}

void end_on_sigterm_with(SignalHandler end) {
  end_by_sigterm = end;
  take_sigterm();
}

void expect_last_words() {
  has_last_words = true;
  take_sigterm();
}

// The first process of a container does not die of SIGTERM.
void take_sigterm() {
  const bool has_use = end_by_sigterm != nullptr || (has_last_words && last_words_signal != 0);
  const struct sigaction present = action_of(SIGTERM);
  const bool is_free = present.sa_handler == SIG_DFL || has_lost_flags(present, on_sigterm);
  if (!has_use || !is_free || is_terminating() || getpid() == 1) return;
  struct sigaction action = {};
  action.sa_sigaction = on_sigterm;
  action.sa_flags = SA_RESTART | SA_SIGINFO;
  sigfillset(&action.sa_mask);
  sigaction(SIGTERM, &action, nullptr);
}

bool is_terminating() {
  return terminating_process == getpid();
}

void terminate_within(std::chrono::seconds time) {
  const itimerspec times{.it_value = {.tv_sec = time.count()}};
  syscall(SYS_timer_settime, termination_timer.load(), 0, &times, nullptr);
}

void terminate_now() {
  if (action_of(SIGTERM).sa_sigaction != on_sigterm) std::signal(SIGTERM, SIG_DFL);
  kill(getpid(), SIGTERM);
}

}  // namespace torchblame::detail
