#include "anomaly/death/helpers.h"

#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csetjmp>
#include <csignal>
#include <ctime>

#include "anomaly/base/own_record.h"
#include "anomaly/base/shared_state.h"

namespace torchblame::detail {
namespace {

constexpr suseconds_t kMicrosecondsForStage = 400'000;

// The stack of a handler may be a few kilobytes. These pages are touched only by a helper.
alignas(64) std::array<std::byte, 512 << 10> helper_stack;
ucontext_t calling_context;
ucontext_t stage_context;
sigjmp_buf end_of_stage;
void (*current_stage)() = nullptr;

// The result is true if the helper has exited with status 0.
bool wait_for_helper(pid_t helper, double deadline) {
  int status = 0;
  for (pid_t ended = 0; helper > 0 && ended == 0; sleep_briefly()) {
    ended = waitpid(helper, &status, WNOHANG | __WALL);
    if (ended != 0) return ended == helper ? status == 0 : errno == ECHILD;
    if (record_time() < deadline) continue;
    kill(helper, SIGKILL);
    break;
  }
  return false;
}

void attempt_stage() {
  const itimerval limit{.it_value = {.tv_usec = kMicrosecondsForStage}};
  setitimer(ITIMER_REAL, &limit, nullptr);
  if (sigsetjmp(end_of_stage, 1) == 0) current_stage();  // NOLINT(*-setjmp-longjmp, cert-err52-cpp)
  const itimerval none{};
  setitimer(ITIMER_REAL, &none, nullptr);
}

[[noreturn]] void work_as_copy(std::span<const Stage> stages) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  prctl(PR_SET_DUMPABLE, 0);  // The core file is the program's.
  close(STDOUT_FILENO);
  close(STDERR_FILENO);
  struct sigaction give_up = {};
  give_up.sa_handler = [](int /*signal*/) { siglongjmp(end_of_stage, 1); };
  sigset_t guarded;
  sigemptyset(&guarded);
  for (const int signal : {SIGSEGV, SIGBUS, SIGABRT, SIGFPE, SIGILL, SIGALRM}) {
    sigaction(signal, &give_up, nullptr);
    sigaddset(&guarded, signal);
  }
  sigprocmask(SIG_UNBLOCK, &guarded, nullptr);
  for (const Stage& stage : stages) {
    current_stage = stage.run;
    break_locks();
    if (!stage.is_on_own_stack) {
      attempt_stage();
      continue;
    }
    getcontext(&stage_context);
    stage_context.uc_stack = {.ss_sp = helper_stack.data(), .ss_size = helper_stack.size()};
    stage_context.uc_link = &calling_context;
    makecontext(&stage_context, attempt_stage, 0);
    swapcontext(&calling_context, &stage_context);
  }
  _exit(0);
}

int become_program(void* arguments) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // A scheduler may send SIGTERM to each process of the job, and so that stays blocked.
  sigset_t blocked;
  sigemptyset(&blocked);
  sigaddset(&blocked, SIGTERM);
  sigprocmask(SIG_SETMASK, &blocked, nullptr);
  auto* const* words = static_cast<char* const*>(arguments);
  execv(words[0], words);
  return 1;
}

}  // namespace

// libc's `fork` would wait for locks, and would run the program's hooks.
void run_in_copy(std::span<const Stage> stages, double deadline) {
  const auto copy = static_cast<pid_t>(syscall(SYS_clone, 0, nullptr, nullptr, nullptr, nullptr));
  if (copy == 0) work_as_copy(stages);
  wait_for_helper(copy, deadline);
}

bool run_program(const char* const* arguments, double deadline) {
  return wait_for_helper(clone(become_program, helper_stack.data() + helper_stack.size(), CLONE_VM,
                               static_cast<void*>(const_cast<char**>(arguments))),
                         deadline);
}

void sleep_briefly() {
  const timespec moment{.tv_nsec = 1'000'000};
  nanosleep(&moment, nullptr);
}

}  // namespace torchblame::detail
