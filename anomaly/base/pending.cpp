#include "anomaly/base/pending.h"

#include <atomic>
#include <deque>
#include <utility>

#include "anomaly/base/shared_state.h"

namespace torchblame::detail {
namespace {

struct Queue : std::deque<FailedCheck> {};

std::atomic<bool> any_queued{false};

[[maybe_unused]] const bool drops_parents_checks = on_fork([] {
  if (any_queued.exchange(false)) abandon(*Locked<Queue>());
});

}  // namespace

void queue_failed_check(FailedCheck failure) {
  const Locked<Queue> queue;
  queue->push_back(std::move(failure));
  any_queued = true;
}

std::optional<FailedCheck> take_failed_check() {
  if (!any_queued.load(std::memory_order_relaxed)) return std::nullopt;
  const Locked<Queue> queue;
  if (queue->empty()) return std::nullopt;
  FailedCheck oldest = std::move(queue->front());
  queue->pop_front();
  any_queued = !queue->empty();
  return oldest;
}

}  // namespace torchblame::detail
