#include "anomaly/stall/threads.h"

#include <pthread.h>

#include <csignal>
#include <system_error>
#include <thread>
#include <utility>

#include "anomaly/base/own_errors.h"

namespace torchblame::detail {

bool start_quiet_thread(std::function<void()> work) {
  sigset_t all;
  sigset_t own;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &own);
  bool has_started = true;
  try {
    std::thread([work = std::move(work)] {
      pthread_setname_np(pthread_self(), "torchblame");
      try {
        work();
      } catch (const std::exception& error) {
        count_own_error("a thread of ours", error.what());
      }
    }).detach();
  } catch (const std::system_error&) {
    has_started = false;
  }
  pthread_sigmask(SIG_SETMASK, &own, nullptr);
  return has_started;
}

}  // namespace torchblame::detail
