#pragma once

#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "anomaly/base/shared_state.h"
#include "cuda_assert/runtime/device_scan.h"
#include "cuda_assert/runtime/mailbox.h"

// The cards that this process has used, and what it does about them as it forks, exits or aborts.

namespace torchblame::detail {

struct Card {
  explicit Card(c10::DeviceIndex index) : device(index), mailbox(device) {}
  Device device;
  Mailbox mailbox;
  std::unique_ptr<ScanTable> scans;
  std::set<Stream> scanning;  // These streams have scans that nobody has waited for.
};

struct Cards {
  std::vector<std::unique_ptr<Card>> by_index;
  std::vector<Arrival> unexplained;  // Collected, and waiting for a thread that may take the GIL.
  std::optional<Arrival> fatal;      // A trap, or a bad index that torch's own assert will meet.
  bool is_dead = false;              // A wait has found the context so.
  bool is_death_explained = false;
};

Locked<Cards> lock_cards();

/// False on ROCm, once our GPU path has failed, and in a child whose parent had used a card.
bool is_usable();
bool has_cards();

/// Gives up the GPU path with one warning, unless the fault is the program's.
void note_fault(const GpuFault& fault);

/// Runs `work`, and returns false if a CUDA call failed in it.
template <class Work>
bool attempt(Work work) {
  try {
    work();
    return true;
  } catch (const GpuFault& fault) {
    note_fault(fault);
    return false;
  }
}

Card* find_card(Cards& cards, c10::Device device);
Card& warm_card(Cards& cards, c10::Device device);

/// Empties the mailboxes into `cards`.
void gather(Cards& cards, bool thorough);

struct Busy {
  const Device* device;
  std::vector<Stream> streams;
  bool has_graphs;
};

std::vector<Busy> busy_cards(bool with_scans);

/// Takes no lock while it waits, so that other threads go on launching. The result is false
/// if a wait has failed.
bool wait_for(const std::vector<Busy>& all);

}  // namespace torchblame::detail
