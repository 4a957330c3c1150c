#include "anomaly/base/process_end.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <ctime>

namespace torchblame::detail {
namespace {

using SignalHandler = void (*)(int);

// A main thread that is stuck in a collective never comes to say anything.
constexpr timespec kWaitForMainThread{.tv_sec = 2};
// The main thread is asked again and again, as it may be in the middle of a report.
constexpr timespec kBetweenRequests{.tv_nsec = 50'000'000};

std::atomic<int> last_words_signal{0};
std::atomic<bool> has_last_words{false};
std::atomic<pid_t> terminating_process{0};
std::atomic<int> termination_timer{-1};

SignalHandler handler_of(int signal) {
  struct sigaction action = {};
  sigaction(signal, nullptr, &action);
  return action.sa_handler;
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

void on_sigterm(int /*signal*/) {
  // A library that has put its own handler in front of this one has other plans.
  if (handler_of(SIGTERM) != on_sigterm) return;
  const int interrupted_errno = errno;
  terminating_process = getpid();
  std::signal(SIGTERM, SIG_DFL);
  const int request = last_words_signal;
  const bool is_heard = handler_of(request) != SIG_DFL && handler_of(request) != SIG_IGN;
  termination_timer = is_heard ? signal_main_thread_after(SIGTERM, kWaitForMainThread, {}) : -1;
  if (termination_timer < 0) {
    terminate_now();
  } else {
    signal_main_thread_after(request, kBetweenRequests, kBetweenRequests);
    syscall(SYS_tgkill, getpid(), getpid(), request);
  }
  errno = interrupted_errno;
}

}  // namespace

void fail_at_exit() {
  on_exit(
      [](int status, void* /*unused*/) {
        if (status != 0) return;
        std::fflush(nullptr);
        _exit(1);
      },
      nullptr);
}

void say_last_words_on(int signal) {
  last_words_signal = signal;
}

// The first process of a container does not die of SIGTERM.
void expect_last_words() {
  has_last_words = true;
  if (last_words_signal == 0 || handler_of(SIGTERM) != SIG_DFL || is_terminating() || getpid() == 1)
    return;
  struct sigaction action = {};
  action.sa_handler = on_sigterm;
  action.sa_flags = SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);
}

void expect_last_words_again() {
  if (has_last_words) expect_last_words();
}

bool is_terminating() {
  return terminating_process == getpid();
}

void terminate_within(std::chrono::seconds time) {
  const itimerspec times{.it_value = {.tv_sec = time.count()}};
  syscall(SYS_timer_settime, termination_timer.load(), 0, &times, nullptr);
}

void terminate_now() {
  std::signal(SIGTERM, SIG_DFL);
  kill(getpid(), SIGTERM);
}

}  // namespace torchblame::detail
