#include "anomaly/stall/interrupts.h"

#include <array>
#include <atomic>
#include <csignal>

#include "anomaly/base/own_record.h"
#include "anomaly/base/process_end.h"
#include "anomaly/base/shared_state.h"

namespace torchblame::detail {
namespace {

using Handler = void (*)(int);

constexpr std::array kInterrupts{SIGINT, SIGTERM};

std::array<std::atomic<Handler>, NSIG> programs_handlers{};
std::atomic<bool> is_overhearing{false};
std::atomic<int> latest_signal{0};
std::atomic<double> latest_time{0};

void on_interrupt(int signal) {
  latest_signal = signal;
  latest_time = record_time();
  programs_handlers[signal].load()(signal);
}

[[maybe_unused]] const bool leaves_signals_to_child = on_fork([] { is_overhearing = false; });

}  // namespace

void overhear_interrupts() {
  is_overhearing = true;
  overhear_new_handlers();
}

void overhear_new_handlers() {
  if (!is_overhearing) return;
  take_sigterm();  // Without its flags, our own handler would pass for one of the program's.
  for (const int signal : kInterrupts) {
    struct sigaction action = {};
    sigaction(signal, nullptr, &action);
    // Python's handlers are all of the plain kind, and any other runs wherever its thread is.
    if ((action.sa_flags & SA_SIGINFO) != 0 || action.sa_handler == SIG_DFL ||
        action.sa_handler == SIG_IGN || action.sa_handler == on_interrupt)
      continue;
    programs_handlers.at(signal) = action.sa_handler;
    action.sa_handler = on_interrupt;
    sigaction(signal, &action, nullptr);
  }
}

Interrupt latest_interrupt() {
  return {latest_signal, latest_time};
}

}  // namespace torchblame::detail
