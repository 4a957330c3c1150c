#include "exceptions/pending.h"

#include <unistd.h>

#include <atomic>
#include <deque>
#include <utility>

#include "exceptions/shared_state.h"

namespace torchblame::detail {
namespace {

struct Queue {
  std::deque<FailedCheck> failures;
  pid_t process = getpid();
};

std::atomic<bool> any_queued{false};

}  // namespace

void queue_failed_check(FailedCheck failure) {
  const Locked<Queue> queue;
  if (std::exchange(queue->process, getpid()) != getpid()) queue->failures.clear();
  queue->failures.push_back(std::move(failure));
  any_queued = true;
}

std::optional<FailedCheck> take_failed_check() {
  if (!any_queued.load(std::memory_order_relaxed)) return std::nullopt;
  const Locked<Queue> queue;
  if (queue->process != getpid()) queue->failures.clear();  // They are a forked child's parent's.
  if (queue->failures.empty()) return std::nullopt;
  FailedCheck oldest = std::move(queue->failures.front());
  queue->failures.pop_front();
  any_queued = !queue->failures.empty();
  return oldest;
}

}  // namespace torchblame::detail
