// The `Accelerator` for CUDA. If our own GPU path fails, it warns once and leaves work to the CPU.

#include <c10/util/Exception.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <future>
#include <thread>
#include <utility>

#include "anomaly/base/frontend.h"
#include "anomaly/base/pending.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/ops/accelerator.h"
#include "cuda_assert/runtime/cards.h"
#include "cuda_assert/runtime/device_fault.h"
#include "cuda_assert/runtime/index_check.h"
#include "cuda_assert/runtime/launch.h"
#include "cuda_assert/runtime/scanning.h"

namespace torchblame::detail {
namespace {

constexpr auto kBriefWait = std::chrono::seconds(10);

// While a wait that has timed out is still waiting, another would only time out too.
struct BriefWait {
  std::shared_future<void> done;
  bool has_timed_out = false;
};

class Cuda final : public Accelerator {
 public:
  bool is_capturing(c10::Device device) override {
    if (device.is_cpu()) return false;
    bool capturing = false;
    if (device.is_cuda() && is_usable())
      attempt([&] { capturing = detail::is_capturing(current_stream(device)); });
    return device.is_cuda() && is_usable() ? capturing : frontend().is_capturing(device);
  }

  bool is_capturing_anywhere() override {
    if (!has_cards()) return false;
    c10::SmallVector<c10::Device, 2> used;
    for (const auto cards = lock_cards(); const auto& card : cards->by_index) {
      if (card) used.emplace_back(c10::kCUDA, card->device.index());
    }
    return std::ranges::any_of(used, [&](c10::Device device) { return is_capturing(device); });
  }

  void beside_captures(const std::function<void()>& work) override {
    if (!has_cards()) return work();
    const RelaxedCapture relaxed;
    work();
  }

  bool can_scan(c10::Device device) override { return can_scan_on(device); }

  std::vector<Ticket> enqueue_scans(std::span<const Memory> memories,
                                    ScanRequest request) override {
    return launch_scans(memories, request);
  }

  bool wait_for_scans() override { return finish_scans(); }

  std::optional<Scanned> result_of(Ticket ticket, c10::ScalarType type, bool is_gated) override {
    return read_scan(ticket, type, is_gated);
  }

  bool has_alarming_scan() override { return is_any_scan_alarming(); }
  Ticket capture_scan(std::span<const Memory> memories) override {
    return launch_captured_scan(memories);
  }
  Kinds take_captured(Ticket ticket) override { return read_captured_scan(ticket); }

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
    std::shared_future<void> done;
    {
      const Locked<BriefWait> latest;
      if (latest->has_timed_out &&
          latest->done.wait_for(std::chrono::seconds(0)) != std::future_status::ready)
        return false;
      std::packaged_task<void()> task([busy = std::move(busy)] { wait_for(busy); });
      done = task.get_future();
      *latest = {done, false};
      std::thread(std::move(task)).detach();
    }
    bool is_done = false;
    frontend().run_unlocked(
        [&] { is_done = done.wait_for(kBriefWait) == std::future_status::ready; });
    if (is_done) return true;
    *Locked<BriefWait>() = {done, true};
    std::fputs("torchblame: warning: the GPU is still busy, so some checks have not run.\n",
               stderr);
    return false;
  }

  std::optional<Diagnosis> explain_fault(std::string_view message) override {
    return explain_device_error(message);
  }

 private:
  static std::vector<Arrival> take_arrivals(bool thorough) {
    const auto cards = lock_cards();
    gather(*cards, thorough);
    if (cards->fatal && cards->fatal->ring == abi::kTrap) {
      cards->is_dead = cards->is_death_explained = true;
    }
    return std::exchange(cards->unexplained, {});
  }
};

[[maybe_unused]] const bool installed = (set_accelerator(&immortal<Cuda>()), true);

}  // namespace

}  // namespace torchblame::detail
