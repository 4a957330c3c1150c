// The `Accelerator` for CUDA. If our own GPU path fails, it warns once and leaves work to the CPU.

#include <c10/util/Exception.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <future>
#include <thread>
#include <unordered_map>
#include <utility>

#include "anomaly/ops/accelerator.h"
#include "cuda_assert/runtime/cards.h"
#include "cuda_assert/runtime/device_fault.h"
#include "cuda_assert/runtime/index_check.h"
#include "cuda_assert/runtime/launch.h"
#include "exceptions/pending.h"
#include "exceptions/shared_state.h"

namespace torchblame::detail {
namespace {

constexpr auto kBriefWait = std::chrono::seconds(10);

class Cuda final : public Accelerator {
 public:
  bool is_capturing(c10::Device device) override {
    bool capturing = false;
    if (device.is_cuda())
      attempt([&] { capturing = detail::is_capturing(current_stream(device)); });
    return capturing;
  }

  bool is_capturing_anywhere() override {
    if (!has_cards()) return false;
    const auto cards = lock_cards();
    return std::ranges::any_of(cards->by_index, [&](const auto& card) {
      return card && is_capturing(c10::Device(c10::kCUDA, card->device.index()));
    });
  }

  bool enqueue_scan(const Memory& memory, bool reads_value) override {
    bool queued = false;
    if (!memory.impl->is_cuda() || !is_usable()) return false;
    attempt([&] {
      Stream stream = current_stream(memory.impl->device());
      const auto cards = lock_cards();
      Card& card = warm_card(*cards, memory.impl->device());
      card.scanning.insert(stream);
      if (!card.scans) card.scans = std::make_unique<ScanTable>(card.device);
      queued = card.scans->enqueue(memory, reads_value, stream);
      if (queued) scan_order_.push_back(card.scans.get());
    });
    return queued;
  }

  std::vector<DeviceScan> collect_scans() override {
    const auto order = std::exchange(scan_order_, {});
    std::unordered_map<ScanTable*, std::pair<std::vector<DeviceScan>, std::size_t>> tables;
    if (!has_cards()) return {};
    bool complete = true;
    for (ScanTable* table : order) {
      if (tables.contains(table)) continue;
      auto& results = tables[table].first;
      complete &= attempt([&] { results = table->collect(); });
    }
    end_scans(complete);
    std::vector<DeviceScan> scans;
    for (ScanTable* table : complete ? order : std::vector<ScanTable*>()) {
      auto& [results, next] = tables[table];
      scans.push_back(results[next++]);
    }
    return scans;
  }

  bool enqueue_check(const CheckInfo& check, const Memory& condition) override {
    return launch_condition(check, condition);
  }

  bool enqueue_predicate(const CheckInfo& check, const PredicateProgram& program,
                         std::span<const Memory> operands) override {
    return launch_predicate(check, program, operands);
  }

  void check_indices(const Call& call) override { launch_index_checks(call); }

  void capture_finite_check(const at::Tensor& tensor) override {
    const auto memory = memory_of(tensor);
    if (!memory || !memory->is_floating()) return;
    TORCH_CHECK(launch_finite_check(tensor, *memory),
                "check_finite cannot be captured in a CUDA graph here");
  }

  void collect_checks(bool wait) override {
    if (!has_cards()) return;
    if (wait && !is_capturing_anywhere()) wait_for(busy_cards(false));
    const std::vector<Arrival> arrivals = take_arrivals(wait);
    const bool is_dead = lock_cards()->is_dead;
    for (const Arrival& arrival : arrivals) {
      queue_failed_check(
          {explain_arrival(arrival, is_dead), arrival.check.on_fail == OnFail::Warn});
    }
    // Checks that never ran must not seem to have passed.
    if (!is_dead || std::exchange(lock_cards()->is_death_explained, true)) return;
    queue_failed_check({*explain_death(true)});
  }

  bool wait_briefly() override {
    if (!has_cards() || is_capturing_anywhere()) return true;
    std::vector<Busy> busy = busy_cards(true);
    if (busy.empty()) return true;
    if (is_stuck_) return false;
    std::packaged_task<void()> task([this, busy = std::move(busy)] {
      wait_for(busy);
      is_stuck_ = false;
    });
    const std::future<void> done = task.get_future();
    std::thread(std::move(task)).detach();
    if (done.wait_for(kBriefWait) == std::future_status::ready) return true;
    is_stuck_ = true;
    std::fputs("torchblame: warning: the GPU is still busy, so some checks have not run.\n",
               stderr);
    return false;
  }

  std::optional<Diagnosis> explain_fault(std::string_view message) override {
    return explain_device_error(message);
  }

 private:
  // A bad index that the context has outlived was refused on the host, or is legal on this device.
  static void end_scans(bool is_alive) {
    const auto cards = lock_cards();
    for (const auto& card : cards->by_index) {
      if (card) card->scanning.clear();
    }
    if (!is_alive) return;
    gather(*cards, false);
    if (cards->fatal && cards->fatal->ring == abi::kBadIndex) cards->fatal.reset();
  }

  static std::vector<Arrival> take_arrivals(bool thorough) {
    const auto cards = lock_cards();
    gather(*cards, thorough);
    if (cards->fatal && cards->fatal->ring == abi::kTrap) {
      cards->is_dead = cards->is_death_explained = true;
    }
    return std::exchange(cards->unexplained, {});
  }

  std::vector<ScanTable*> scan_order_;  // Guarded by the device log.
  std::atomic<bool> is_stuck_{false};   // A brief wait has timed out, and is still waiting.
};

[[maybe_unused]] const bool installed = (set_accelerator(&immortal<Cuda>()), true);

}  // namespace

}  // namespace torchblame::detail
