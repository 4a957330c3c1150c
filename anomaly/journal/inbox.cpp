#include "anomaly/journal/inbox.h"

#include <algorithm>
#include <atomic>
#include <iterator>
#include <utility>

#include "anomaly/provenance/marks.h"
#include "exceptions/process_end.h"
#include "exceptions/shared_state.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxSpareEntries = 8192;
constexpr std::size_t kMaxSpareUses = 6;

struct Inbox {
  Entries fresh;
  Entries spare;
  std::size_t bytes = 0;  // It counts those of the whole journal.
  RecordBudget budget;
};

std::atomic<bool> any_entries{false};

}  // namespace

std::unique_ptr<Entry> blank_entry() {
  if (const Locked<Inbox> inbox; !inbox->spare.empty()) {
    std::unique_ptr<Entry> entry = std::move(inbox->spare.back());
    inbox->spare.pop_back();
    return entry;
  }
  return std::make_unique<Entry>();
}

bool hand_in(std::unique_ptr<Entry> entry) {
  if (!any_entries.load(std::memory_order_relaxed) && !any_entries.exchange(true)) {
    pin_marks(true);
    expect_last_words();  // The journal may hold harm that nobody knows of yet.
  }
  const Locked<Inbox> inbox;
  inbox->bytes += entry->bytes();
  inbox->fresh.push_back(std::move(entry));
  return inbox->budget.is_spent_by(inbox->bytes);
}

void take_handed_in(Entries& entries) {
  const Locked<Inbox> inbox;
  std::ranges::move(inbox->fresh, std::back_inserter(entries));
  inbox->fresh.clear();
}

void recycle(Entries& entries) {
  // A list that has held all of a model's tensors is too large to keep for any op.
  std::erase_if(entries, [](const auto& entry) { return entry->uses.capacity() > kMaxSpareUses; });
  for (const auto& entry : entries) entry->clear();
  bool is_empty = false;
  {
    const Locked<Inbox> inbox;
    while (!entries.empty() && inbox->spare.size() < kMaxSpareEntries) {
      inbox->spare.push_back(std::move(entries.back()));
      entries.pop_back();
    }
    inbox->bytes = 0;
    is_empty = inbox->fresh.empty();
    any_entries = !is_empty;
  }
  entries.clear();
  pin_marks(false);
  if (!is_empty) pin_marks(true);
}

bool has_entries() {
  return any_entries.load(std::memory_order_relaxed);
}

}  // namespace torchblame::detail
