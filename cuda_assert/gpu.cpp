#include "cuda_assert/gpu.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <future>
#include <memory>
#include <thread>
#include <utility>

#include "anomaly/accelerator.h"
#include "anomaly/host.h"
#include "anomaly/locate.h"
#include "cuda_assert/device_scan.h"
#include "cuda_assert/elements.h"
#include "cuda_assert/mailbox.h"
#include "exceptions/pending.h"
#include "exceptions/shared_state.h"
#include "exceptions/text.h"

namespace torchblame::detail {
namespace {

constexpr auto kWaitAtExit = std::chrono::seconds(10);
constexpr std::string_view kMustRestart =
    "The CUDA context is dead: every later CUDA call fails, and the process must restart.";

struct Card {
  explicit Card(c10::DeviceIndex index) : device(index), mailbox(device) {}
  Device device;
  Mailbox mailbox;
  std::unique_ptr<ScanTable> scans;  // Guarded by the device log, which waits while it uses this.
};

struct Cards {
  std::vector<std::unique_ptr<Card>> by_index;
  std::vector<Arrival> unexplained;  // Collected, and waiting for a thread that may take the GIL.
  std::optional<Arrival> fatal;      // A trap, or a bad index that torch's own assert will meet.
};

std::atomic<bool> in_use{false};
std::atomic<bool> broken{false};
std::atomic<Cards*> cards_for_abort{nullptr};
std::terminate_handler previous_terminate = nullptr;

bool is_usable() {
  return !broken.load(std::memory_order_relaxed) && !(in_use && in_forked_child());
}

// Runs `work`, and returns false if our own GPU path failed in it.
template <class Work>
bool attempt(Work work) {
  try {
    work();
    return true;
  } catch (const GpuFault& fault) {
    // Not one of Python's warnings: a filter could make that stop the training.
    if (!fault.context_is_dead() && !broken.exchange(true)) {
      std::fprintf(stderr,
                   "torchblame: warning: its GPU path has failed: %s. Checks now wait for the GPU, "
                   "and a NaN born there is found but not traced.\n",
                   fault.what());
    }
    return false;
  }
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

// Freeing a tensor in a dead context can throw from a destructor. Locks are of no use by then.
[[noreturn]] void report_and_terminate() {
  if (Cards* cards = in_forked_child() ? nullptr : cards_for_abort.load()) {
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
  if (!has_native_host()) return;
  accelerator().wait_before_exit();
  accelerator().collect_checks(false);
  bool failed = false;
  while (const auto failure = take_failed_check()) {
    host().warn(failure->report);
    failed |= !failure->only_warns;
  }
  if (failed) fail_at_exit();
}

Card* find_card(Cards& cards, c10::Device device) {
  const auto index = static_cast<std::size_t>(static_cast<unsigned char>(device.index()));
  if (index >= cards.by_index.size()) cards.by_index.resize(index + 1);
  return cards.by_index[index].get();
}

Card& warm_card(Cards& cards, c10::Device device) {
  if (Card* card = find_card(cards, device)) return *card;
  auto card = std::make_unique<Card>(device.index());
  if (!in_use.exchange(true)) {
    cards_for_abort = &cards;
    previous_terminate = std::set_terminate(report_and_terminate);
    std::atexit(report_at_exit);
  }
  return *(cards.by_index[static_cast<unsigned char>(device.index())] = std::move(card));
}

// Waits without the lock, so that other threads go on launching.
void wait_for_checks() {
  struct Busy {
    const Device* device;
    std::vector<Stream> streams;
    bool has_graphs;
  };
  std::vector<Busy> all;
  {
    const Locked<Cards> cards;
    for (const auto& card : cards->by_index) {
      if (card)
        all.push_back(
            {&card->device, card->mailbox.busy_streams(), card->mailbox.has_captured_checks()});
    }
  }
  for (const Busy& busy : all) {
    attempt([&] {
      if (is_capturing(current_stream(c10::Device(c10::kCUDA, busy.device->index())))) return;
      if (busy.has_graphs) busy.device->wait_for_all();
      for (Stream stream : busy.streams) busy.device->wait_for(stream);
    });
  }
}

Report explain_arrival(const Arrival& arrival) {
  Report report = explain_check(arrival.check, arrival.failure);
  if (arrival.ring != abi::kOrdinary) report.notes.emplace_back(kMustRestart);
  return report;
}

class Cuda final : public Accelerator {
 public:
  bool is_capturing(c10::Device device) override {
    bool capturing = false;
    if (device.is_cuda())
      attempt([&] { capturing = detail::is_capturing(current_stream(device)); });
    return capturing;
  }

  bool enqueue_scan(const Memory& memory, bool reads_value) override {
    bool queued = false;
    if (!memory.impl->is_cuda() || !is_usable()) return false;
    attempt([&] {
      Card& card = warm_card(*Locked<Cards>(), memory.impl->device());
      if (!card.scans) card.scans = std::make_unique<ScanTable>(card.device);
      queued = card.scans->enqueue(memory, reads_value, current_stream(memory.impl->device()));
      if (queued) scan_order_.push_back(card.scans.get());
    });
    return queued;
  }

  std::vector<DeviceScan> collect_scans() override {
    const auto order = std::exchange(scan_order_, {});
    std::unordered_map<ScanTable*, std::pair<std::vector<DeviceScan>, std::size_t>> tables;
    bool complete = !in_forked_child();
    for (ScanTable* table : order) {
      if (in_forked_child() || tables.contains(table)) continue;
      auto& results = tables[table].first;
      complete &= attempt([&] { results = table->collect(); });
    }
    std::vector<DeviceScan> scans;
    for (ScanTable* table : complete ? order : std::vector<ScanTable*>()) {
      auto& [results, next] = tables[table];
      scans.push_back(results[next++]);
    }
    return scans;
  }

  void check_indices(const Call& call) override {
    for (const IndexRule& rule : index_rules(call)) {
      const auto memory = memory_of(*rule.indices);
      abi::ConditionArgs args{};
      if (!memory || !rule.indices->is_cuda() || is_capturing(rule.indices->device()) ||
          !describe_elements({&*memory, 1}, memory->layout.sizes, args.shape, args.operands)) {
        continue;
      }
      args.scalars[0].integer = rule.low;
      args.scalars[1].integer = rule.size;
      args.scalars[2].integer = rule.ignored.value_or(rule.low);
      if (rule.size == 0) args.scalars[2].integer = std::numeric_limits<abi::Index>::min();
      CheckInfo check = describe_check({}, {rule.indices, 1}, rule.indices->sizes());
      check.operands = {{rule.name, memory->type}};
      check.op = &call.op;
      check.rule = rule;
      check.rule->indices = nullptr;
      launch_check(
          std::move(check), [](const Device& device, bool) { return device.check_indices; },
          args.shape.numel, args.launch, &args);
    }
  }

  void capture_finite_check(const at::Tensor& tensor) override {
    const auto memory = memory_of(tensor);
    if (!memory || !memory->is_floating()) return;
    abi::ConditionArgs args{};
    const Encoding& encoding = *memory->layout.encoding;
    args.scalars[0].integer = static_cast<abi::Index>(encoding.mask);
    args.scalars[1].integer = static_cast<abi::Index>(encoding.flip);
    args.scalars[2].integer = static_cast<abi::Index>(encoding.threshold);
    const bool launched =
        describe_values(*memory, args.shape, args.operands[0]) &&
        launch_check(
            describe_check({"the tensor is finite"}, {&tensor, 1}, {args.shape.numel}),
            [](const Device& device, bool) { return device.check_finite; }, args.shape.numel,
            args.launch, &args);
    TORCH_CHECK(launched, "check_finite cannot be captured in a CUDA graph here");
  }

  void collect_checks(bool wait) override {
    if (!in_use.load(std::memory_order_relaxed) || in_forked_child()) return;
    if (wait) wait_for_checks();
    for (const Arrival& arrival : take_arrivals(wait)) {
      queue_failed_check({explain_arrival(arrival), arrival.check.on_fail == OnFail::Warn});
    }
  }

  bool wait_before_exit() override {
    if (!in_use || in_forked_child()) return true;
    std::packaged_task<void()> task(wait_for_checks);
    const std::future<void> done = task.get_future();
    std::thread(std::move(task)).detach();
    if (done.wait_for(kWaitAtExit) == std::future_status::ready) return true;
    std::fputs("torchblame: warning: some checks had not run when the program ended.\n", stderr);
    return false;
  }

  bool explain_fault(Report& report, std::string_view message) override {
    if (!contains_any(message, {"CUDA error", "CUDA_ERROR", "CUBLAS_STATUS", "cuDNN error"}))
      return false;
    const bool is_fatal =
        contains_any(message, {"device-side assert", "illegal memory access", "illegal instruction",
                               "unspecified launch failure", "misaligned address",
                               "uncorrectable ECC", "timed out"});
    // Our own trap is known by its record, as the error that it causes differs between cards.
    if (const auto fatal = take_fatal()) {
      report = explain_arrival(*fatal);
    } else if (is_fatal) {
      report.kind = "device_fault";
      report.message =
          "a kernel that was launched earlier has failed" + position_text(report.blame);
      report.notes.emplace_back(kMustRestart);
      report.help.emplace_back(
          "run again with CUDA_LAUNCH_BLOCKING=1 to stop at the launch itself");
    }
    return !report.kind.empty();
  }

 private:
  static std::vector<Arrival> take_arrivals(bool thorough) {
    const Locked<Cards> cards;
    gather(*cards, thorough);
    return std::exchange(cards->unexplained, {});
  }

  static std::optional<Arrival> take_fatal() {
    if (!in_use || in_forked_child()) return std::nullopt;
    const Locked<Cards> cards;
    gather(*cards, true);
    // torch's exception carries the trap's report, so it is not raised a second time.
    std::erase_if(cards->unexplained, [](const Arrival& each) { return each.ring == abi::kTrap; });
    return cards->fatal;
  }

  std::vector<ScanTable*> scan_order_;  // Guarded by the device log.
};

[[maybe_unused]] const bool installed = (set_accelerator(&immortal<Cuda>()), true);

}  // namespace

bool launch_check(CheckInfo check, const KernelChoice& choose, abi::Index elements,
                  abi::Launch& launch, void* args) {
  return is_usable() && attempt([&] {
           Stream stream = current_stream(check.device);
           check.is_captured = is_capturing(stream);
           const Locked<Cards> cards;
           TORCH_CHECK(!check.is_captured || find_card(*cards, check.device) != nullptr,
                       "the first check on a GPU loads kernels, which cannot be done while a CUDA "
                       "graph is captured: run the step once before capturing it");
           Card& card = warm_card(*cards, check.device);
           Kernel kernel = choose(card.device, check.is_captured);
           launch = card.mailbox.register_check(std::move(check), stream);
           try {
             card.device.launch(kernel, stream, elements, args);
           } catch (const GpuFault&) {
             card.mailbox.withdraw(launch);
             throw;
           }
           gather(*cards, false);
         });
}

}  // namespace torchblame::detail
