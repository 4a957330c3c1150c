#pragma once

#include <memory>

#include "anomaly/journal/entry.h"

// Any thread can add to the journal at once, even while another is judging it.

namespace torchblame::detail {

/// An empty entry. Old ones are used again, with the memory of their lists.
std::unique_ptr<Entry> blank_entry();

/// Hands an entry in. The result is true if the journal has become too long to go on.
bool hand_in(std::unique_ptr<Entry> entry);

/// Moves what has been handed in to the end of `entries`.
void take_handed_in(Entries& entries);

/// Empties `entries`, which begins a new journal.
void recycle(Entries& entries);

/// False if nothing has been handed in since the journal began. It takes no lock.
bool has_entries();

}  // namespace torchblame::detail
