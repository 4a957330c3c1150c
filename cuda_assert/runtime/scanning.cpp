#include "cuda_assert/runtime/scanning.h"

#include <algorithm>
#include <utility>

#include "cuda_assert/runtime/cards.h"

namespace torchblame::detail {
namespace {

ScanTable& table_on(Cards& cards, c10::Device device) {
  Card& card = warm_card(cards, device);
  if (!card.scans) {
    const RelaxedCapture relaxed;
    card.scans = std::make_unique<ScanTable>(card.device);
  }
  return *card.scans;
}

ScanTable& table_of(const Cards& cards, Ticket ticket) {
  return *cards.by_index.at(static_cast<unsigned char>(ScanTable::device_of(ticket)))->scans;
}

}  // namespace

bool can_scan_on(c10::Device device) {
  return device.is_cuda() && is_usable() && attempt([&] { table_on(*lock_cards(), device); });
}

std::vector<Ticket> launch_scans(std::span<const Memory> memories, ScanRequest request) {
  std::vector<Ticket> tickets(memories.size());
  std::vector<const Memory*> run;
  for (std::size_t first = 0; first < memories.size(); first += run.size()) {
    const c10::Device device = memories[first].impl->device();
    run.clear();
    for (std::size_t i = first; i < memories.size() && memories[i].impl->device() == device; ++i)
      run.push_back(&memories[i]);
    if (!device.is_cuda() || !is_usable()) continue;
    attempt([&] {
      Stream stream = current_stream(device);
      if (is_capturing(stream)) return;
      const auto cards = lock_cards();
      table_on(*cards, device)
          .enqueue(run, request, stream, std::span(tickets).subspan(first, run.size()));
      find_card(*cards, device)->scanning.insert(stream);
    });
  }
  return tickets;
}

bool finish_scans() {
  if (!has_cards()) return false;
  std::vector<Busy> busy;
  for (const auto cards = lock_cards(); const auto& card : cards->by_index) {
    if (!card || card->scanning.empty()) continue;
    const auto streams = std::exchange(card->scanning, {});
    busy.push_back({&card->device, {streams.begin(), streams.end()}, false});
    // The program's own stream has mostly waited for the others, as it does for FSDP's.
    attempt([&] {
      Stream own = current_stream({c10::kCUDA, card->device.index()});
      std::ranges::partition(busy.back().streams, [&](Stream each) { return each == own; });
    });
  }
  const bool have_finished = wait_for(busy);
  const auto cards = lock_cards();
  if (!have_finished || cards->is_dead) return false;
  for (const auto& card : cards->by_index) {
    if (card && card->scans) card->scans->forget_alarm();
  }
  // A bad index that the context has outlived was refused on the host, or is legal on this device.
  gather(*cards, false);
  if (!busy.empty() && cards->fatal && cards->fatal->ring == abi::kBadIndex) cards->fatal.reset();
  return true;
}

std::optional<Scanned> read_scan(Ticket ticket, c10::ScalarType type, bool is_gated) {
  return has_cards() ? table_of(*lock_cards(), ticket).result_of(ticket, type, is_gated)
                     : std::nullopt;
}

bool is_any_scan_alarming() {
  return has_cards() && std::ranges::any_of(lock_cards()->by_index, [](const auto& card) {
           return card && card->scans && card->scans->has_alarm();
         });
}

Ticket launch_captured_scan(std::span<const Memory> memories) {
  const c10::Device device = memories.front().impl->device();
  std::vector<const Memory*> own;
  for (const Memory& memory : memories) {
    if (memory.impl->device() == device) own.push_back(&memory);
  }
  Ticket ticket = 0;
  if (can_scan_on(device))
    attempt([&] { ticket = table_on(*lock_cards(), device).capture(own, current_stream(device)); });
  return ticket;
}

Kinds read_captured_scan(Ticket ticket) {
  return ticket != 0 && has_cards() ? table_of(*lock_cards(), ticket).take_captured(ticket) : 0;
}

}  // namespace torchblame::detail
