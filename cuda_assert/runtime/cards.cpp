#include "cuda_assert/runtime/cards.h"

#include <ATen/detail/CUDAHooksInterface.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <utility>

#include "anomaly/alarms/deliver.h"
#include "anomaly/base/frontend.h"
#include "anomaly/base/pending.h"
#include "anomaly/base/process_end.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/explain/make_report.h"

namespace torchblame::detail {
namespace {

std::atomic<bool> in_use{false};
std::atomic<bool> inherited{false};  // From a parent process, and so not to be touched.
std::atomic<bool> broken{false};
std::atomic<Cards*> cards_for_abort{nullptr};
std::terminate_handler previous_terminate = nullptr;

[[maybe_unused]] const bool leaves_parents_cards = on_fork([] { inherited = in_use.load(); });

// Freeing a tensor in a dead context can throw from a destructor. Locks are of no use by then.
[[noreturn]] void report_and_terminate() {
  if (Cards* cards = inherited ? nullptr : cards_for_abort.load()) {
    gather(*cards, true);
    if (cards->fatal) cards->unexplained.push_back(*cards->fatal);
    for (const Arrival& arrival : cards->unexplained) {
      if (arrival.ring == abi::kTrap && &arrival != &cards->unexplained.back()) continue;
      std::fputs(sketch_check(arrival.check, arrival.failure).c_str(), stderr);
    }
  }
  if (previous_terminate != nullptr) previous_terminate();
  std::abort();
}

// In a Python program, the interpreter's own exit hook has done this.
void report_at_exit() {
  if (!frontend().is_native()) return;
  accelerator().wait_briefly();
  accelerator().collect_checks(false);
  bool failed = false;
  while (const auto failure = take_failed_check()) {
    deliver(make_report(failure->diagnosis), Channel::Warn);
    failed |= !failure->only_warns;
  }
  if (failed) fail_at_exit();
}

}  // namespace

Locked<Cards> lock_cards() {
  return {};
}

bool is_usable() {
  static const bool is_rocm = at::detail::getCUDAHooks().hasROCM();
  return !broken && !inherited && !is_rocm;
}

bool has_cards() {
  return in_use && !inherited;
}

void note_fault(const GpuFault& fault) {
  if (fault.context_is_dead() || fault.will_pass() || broken.exchange(true)) return;
  // Not one of Python's warnings: a filter could make that stop the training.
  std::fprintf(stderr,
               "torchblame: warning: its GPU path has failed: %s. Checks now wait for the GPU, "
               "and a NaN born there is found but not traced.\n",
               fault.what());
}

Card* find_card(Cards& cards, c10::Device device) {
  const auto index = static_cast<std::size_t>(static_cast<unsigned char>(device.index()));
  if (index >= cards.by_index.size()) cards.by_index.resize(index + 1);
  return cards.by_index[index].get();
}

Card& warm_card(Cards& cards, c10::Device device) {
  if (Card* card = find_card(cards, device)) return *card;
  const RelaxedCapture relaxed;
  auto card = std::make_unique<Card>(device.index());
  if (!in_use.exchange(true)) {
    cards_for_abort = &cards;
    previous_terminate = std::set_terminate(report_and_terminate);
    std::atexit(report_at_exit);
  }
  return *(cards.by_index[static_cast<unsigned char>(device.index())] = std::move(card));
}

void gather(Cards& cards, bool thorough) {
  for (const auto& card : cards.by_index) {
    for (Arrival& arrival : card ? card->mailbox.collect(thorough) : std::vector<Arrival>()) {
      if (arrival.ring != abi::kOrdinary && (!cards.fatal || arrival.ring == abi::kTrap)) {
        cards.fatal = arrival;
      }
      if (arrival.ring != abi::kBadIndex) cards.unexplained.push_back(std::move(arrival));
    }
  }
}

std::vector<Busy> busy_cards(bool with_scans) {
  std::vector<Busy> all;
  const Locked<Cards> cards;
  for (const auto& card : cards->by_index) {
    if (!card) continue;
    Busy busy{
        &card->device, card->mailbox.busy_streams(),
        card->mailbox.has_captured_checks() || (card->scans && card->scans->has_captured_scans())};
    if (with_scans) std::ranges::copy(card->scanning, std::back_inserter(busy.streams));
    if (busy.has_graphs || !busy.streams.empty()) all.push_back(std::move(busy));
  }
  return all;
}

bool wait_for(const std::vector<Busy>& all) {
  bool have_finished = true;
  for (const Busy& busy : all) {
    try {
      if (busy.has_graphs) busy.device->wait_for_all();
      for (Stream stream : busy.streams) {
        if (stream == busy.streams.front() || !busy.device->has_finished(stream))
          busy.device->wait_for(stream);
      }
    } catch (const GpuFault& fault) {
      note_fault(fault);
      have_finished = false;
      if (fault.context_is_dead()) Locked<Cards>()->is_dead = true;
    }
  }
  return have_finished;
}

}  // namespace torchblame::detail
