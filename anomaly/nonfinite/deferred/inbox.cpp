#include "anomaly/nonfinite/deferred/inbox.h"

#include <algorithm>
#include <atomic>

#include "anomaly/base/process_end.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/nonfinite/marks.h"
#include "anomaly/record/log.h"

namespace torchblame::detail {
namespace {

struct Inbox {
  Entries fresh;
  std::size_t bytes = 0;  // This counts those that the journal has taken too.
  RecordBudget budget;
};

std::atomic<bool> any_entries{false};

}  // namespace

void open_journal() {
  if (any_entries.load(std::memory_order_relaxed) || any_entries.exchange(true)) return;
  pin_marks(true);
  expect_last_words();  // The journal may hold harm that nobody knows of yet.
}

void hand_in(std::unique_ptr<Entry> entry) {
  {
    const Locked<Inbox> inbox;
    inbox->bytes += entry->bytes();
    inbox->fresh.push_back(std::move(entry));
    if (inbox->budget.is_spent_by(inbox->bytes)) thread_state().is_journal_too_long = true;
  }
  open_journal();
}

void take_handed_in(Entries& entries) {
  const Locked<Inbox> inbox;
  std::ranges::move(inbox->fresh, std::back_inserter(entries));
  inbox->fresh.clear();
}

void close_journal(std::uint64_t tick) {
  pin_marks(false);
  any_entries = false;
  thread_state().is_journal_too_long = false;
  bool has_later = release_deferred_ops(tick);
  {
    const Locked<Inbox> inbox;
    inbox->bytes = 0;
    has_later |= !inbox->fresh.empty();
  }
  if (has_later) open_journal();
}

bool has_entries() {
  return any_entries.load(std::memory_order_relaxed);
}

}  // namespace torchblame::detail
