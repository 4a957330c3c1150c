#pragma once

#include "anomaly/nonfinite/deferred/entry.h"

// Any thread can add to the journal at once, even while another is judging it.

namespace torchblame::detail {

/// Hands an entry in. That sets `ThreadState::is_journal_too_long` once there are too many.
void hand_in(std::unique_ptr<Entry> entry);

/// Moves what has been handed in to the end of `entries`.
void take_handed_in(Entries& entries);

/// Takes note that the journal has something in it: an entry, or a deferred op in the log.
void open_journal();
/// Begins a new journal, to which the ops after a tick belong.
void close_journal(std::uint64_t tick);
/// False if the journal is empty. This takes no lock.
bool has_entries();

}  // namespace torchblame::detail
