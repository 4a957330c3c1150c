#include "anomaly/alarms/late.h"

#include <algorithm>
#include <atomic>
#include <list>
#include <thread>
#include <utility>

#include "anomaly/base/shared_state.h"
#include "anomaly/nonfinite/deferred/journal.h"

namespace torchblame::detail {
namespace {

struct LateVerdict {
  std::function<void()> conclude;
  std::function<bool()> is_overdue;
  std::thread::id thread = std::this_thread::get_id();
};

struct LateVerdicts : std::list<LateVerdict> {};

std::atomic<std::size_t> late_count{0};

[[maybe_unused]] const bool drops_parents_verdicts = on_fork([] {
  if (late_count.exchange(0) > 0) abandon(*Locked<LateVerdicts>());
});

}  // namespace

void put_off(std::function<void()> conclude, std::function<bool()> is_overdue) {
  const Locked<LateVerdicts> late;
  late->push_back({std::move(conclude), std::move(is_overdue)});
  late_count = late->size();
}

bool is_any_put_off_overdue() {
  return count_put_off() > 0 &&
         std::ranges::any_of(*Locked<LateVerdicts>(),
                             [](const LateVerdict& each) { return each.is_overdue(); });
}

std::size_t count_put_off() {
  return late_count.load(std::memory_order_relaxed);
}

void conclude_put_off(bool of_all_threads, std::span<const at::Tensor> gradients) {
  if (count_put_off() > 0 && accelerator().is_capturing_anywhere()) return;
  std::list<LateVerdict> due;
  if (count_put_off() > 0) {
    const Locked<LateVerdicts> late;
    for (auto each = late->begin(); each != late->end();) {
      const auto verdict = each++;
      if (of_all_threads || verdict->thread == std::this_thread::get_id())
        due.splice(due.end(), *late, verdict);
    }
    late_count = late->size();
  }
  end_journal(gradients);
  for (const LateVerdict& verdict : due) verdict.conclude();
}

}  // namespace torchblame::detail
