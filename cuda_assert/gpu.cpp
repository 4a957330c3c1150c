#include "cuda_assert/gpu.h"

#include <c10/util/Exception.h>
#include <fmt/format.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <future>
#include <memory>
#include <set>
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

constexpr auto kBriefWait = std::chrono::seconds(10);
constexpr std::string_view kMustRestart =
    "The CUDA context is dead: every later CUDA call fails, and the process must restart.";

struct Card {
  explicit Card(c10::DeviceIndex index) : device(index), mailbox(device) {}
  Device device;
  Mailbox mailbox;
  std::unique_ptr<ScanTable> scans;  // Guarded by the device log, which waits while it uses this.
  std::set<Stream> scanning;
};

struct Cards {
  std::vector<std::unique_ptr<Card>> by_index;
  std::vector<Arrival> unexplained;  // Collected, and waiting for a thread that may take the GIL.
  std::optional<Arrival> fatal;      // A trap, or a bad index that torch's own assert will meet.
  bool is_dead = false;              // A wait has found the context so.
  bool is_death_explained = false;
};

std::atomic<bool> in_use{false};
std::atomic<bool> inherited{false};  // From a parent process, and so not to be touched.
std::atomic<bool> broken{false};
std::atomic<Cards*> cards_for_abort{nullptr};
std::terminate_handler previous_terminate = nullptr;

[[maybe_unused]] const int fork_handler =
    pthread_atfork(nullptr, nullptr, [] { inherited = in_use.load(); });

bool is_usable() {
  return !broken && !inherited;
}

bool has_cards() {
  return in_use && !inherited;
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
  if (!has_native_host()) return;
  accelerator().wait_briefly();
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

struct Busy {
  const Device* device;
  std::vector<Stream> streams;
  bool has_graphs;
};

std::vector<Busy> busy_cards(bool with_scans) {
  std::vector<Busy> all;
  const Locked<Cards> cards;
  for (const auto& card : cards->by_index) {
    if (!card) continue;
    Busy busy{&card->device, card->mailbox.busy_streams(), card->mailbox.has_captured_checks()};
    if (with_scans) std::ranges::copy(card->scanning, std::back_inserter(busy.streams));
    if (busy.has_graphs || !busy.streams.empty()) all.push_back(std::move(busy));
  }
  return all;
}

// Without the lock, so that other threads go on launching.
void wait_for(const std::vector<Busy>& all) {
  for (const Busy& busy : all) {
    const bool has_finished = attempt([&] {
      if (busy.has_graphs) busy.device->wait_for_all();
      for (Stream stream : busy.streams) busy.device->wait_for(stream);
    });
    if (!has_finished && !broken) Locked<Cards>()->is_dead = true;
  }
}

Report explain_arrival(const Arrival& arrival, bool is_dead) {
  Report report = explain_check(arrival.check, arrival.failure);
  if (arrival.ring != abi::kOrdinary) {
    report.notes.emplace_back(kMustRestart);
  } else if (arrival.check.on_fail == OnFail::Raise && !is_dead) {
    report.notes.push_back(
        fmt::format("It ran on {}, which is still usable. Work queued after it has run too.",
                    arrival.check.device.str()));
  }
  return report;
}

void explain_unknown_fault(Report& report) {
  report.kind = "device_fault";
  report.message = "a kernel that was launched earlier has failed" + position_text(report.blame);
  report.notes.emplace_back(kMustRestart);
  report.help.emplace_back("run again with CUDA_LAUNCH_BLOCKING=1 to stop at the launch itself");
}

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
    const Locked<Cards> cards;
    return std::ranges::any_of(cards->by_index, [&](const auto& card) {
      return card && is_capturing(c10::Device(c10::kCUDA, card->device.index()));
    });
  }

  bool enqueue_scan(const Memory& memory, bool reads_value) override {
    bool queued = false;
    if (!memory.impl->is_cuda() || !is_usable()) return false;
    attempt([&] {
      Stream stream = current_stream(memory.impl->device());
      const Locked<Cards> cards;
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
    if (inherited) return {};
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

  void check_indices(const Call& call) override {
    for (const IndexRule& rule : index_rules(call)) {
      const auto memory = memory_of(*rule.indices);
      if (memory && memory->on_cpu()) check_host_indices(call, rule);
      abi::ConditionArgs args{};
      if (!memory || !rule.indices->is_cuda() || is_capturing(rule.indices->device()) ||
          !describe_elements({&*memory, 1}, memory->layout.sizes, args.shape, args.operands)) {
        continue;
      }
      args.scalars[0].integer = rule.low;
      args.scalars[1].integer = rule.size;
      args.scalars[2].integer = rule.ignored.value_or(std::numeric_limits<abi::Index>::min());
      launch_check(
          describe_index_check(call, rule),
          [](const Device& device, bool) { return device.check_indices; }, args.shape.numel,
          args.launch, &args);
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
    if (!has_cards()) return;
    if (wait && !is_capturing_anywhere()) wait_for(busy_cards(false));
    const std::vector<Arrival> arrivals = take_arrivals(wait);
    const bool is_dead = Locked<Cards>()->is_dead;
    for (const Arrival& arrival : arrivals) {
      queue_failed_check(
          {explain_arrival(arrival, is_dead), arrival.check.on_fail == OnFail::Warn});
    }
    // Checks that never ran must not seem to have passed.
    if (!is_dead || std::exchange(Locked<Cards>()->is_death_explained, true)) return;
    Report report;
    report.blame.rank = host().rank();
    explain_death(report, true);
    queue_failed_check({std::move(report)});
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

  bool explain_fault(Report& report, std::string_view message) override {
    if (!contains_any(message, {"CUDA error", "CUDA_ERROR", "CUDA driver error", "CUBLAS_STATUS",
                                "cuDNN error", "Triton Error [CUDA]"})) {
      return false;
    }
    const bool is_fatal =
        contains_any(message, {"device-side assert", "illegal memory access", "illegal instruction",
                               "unspecified launch failure", "misaligned address",
                               "uncorrectable ECC", "timed out"});
    return explain_death(report, is_fatal);
  }

 private:
  static bool explain_death(Report& report, bool is_certain) {
    // Our own trap is known by its record, as the error that it causes differs between cards.
    const auto fatal = take_fatal();
    if (!fatal && !is_certain) return false;
    if (fatal) {
      report = explain_arrival(*fatal, true);
    } else {
      explain_unknown_fault(report);
    }
    const Locked<Cards> cards;
    cards->is_dead = cards->is_death_explained = true;
    return true;
  }

  static CheckInfo describe_index_check(const Call& call, const IndexRule& rule) {
    CheckInfo check = describe_check({}, {rule.indices, 1}, rule.indices->sizes());
    check.operands = {{rule.name, rule.indices->scalar_type()}};
    check.op = &call.op;
    check.rule = rule;
    check.rule->indices = nullptr;
    return check;
  }

  // Indexing, alone among the ops, takes these and moves them to the device itself.
  static void check_host_indices(const Call& call, const IndexRule& rule) {
    const auto bad = call.tensor("indices") != nullptr && call.tensor("self") != nullptr
                         ? find_bad_index(rule)
                         : std::nullopt;
    if (!bad || !is_usable()) return;
    Arrival arrival{abi::kBadIndex,
                    describe_index_check(call, rule),
                    {1, bad->flat_position, {static_cast<abi::Word>(bad->value)}}};
    arrival.check.device = call.tensor("self")->device();
    attempt([&] {
      const Locked<Cards> cards;
      warm_card(*cards, arrival.check.device);
      if (!cards->fatal) cards->fatal = std::move(arrival);
    });
  }

  // A bad index that the context has outlived was refused on the host, or is legal on this device.
  static void end_scans(bool is_alive) {
    const Locked<Cards> cards;
    for (const auto& card : cards->by_index) {
      if (card) card->scanning.clear();
    }
    if (!is_alive) return;
    gather(*cards, false);
    if (cards->fatal && cards->fatal->ring == abi::kBadIndex) cards->fatal.reset();
  }

  static std::vector<Arrival> take_arrivals(bool thorough) {
    const Locked<Cards> cards;
    gather(*cards, thorough);
    if (cards->fatal && cards->fatal->ring == abi::kTrap) {
      cards->is_dead = cards->is_death_explained = true;
    }
    return std::exchange(cards->unexplained, {});
  }

  static std::optional<Arrival> take_fatal() {
    if (!has_cards()) return std::nullopt;
    const Locked<Cards> cards;
    gather(*cards, true);
    // torch's exception carries the trap's report, so it is not raised a second time.
    std::erase_if(cards->unexplained, [](const Arrival& each) { return each.ring == abi::kTrap; });
    return cards->fatal;
  }

  std::vector<ScanTable*> scan_order_;  // Guarded by the device log.
  std::atomic<bool> is_stuck_{false};   // A brief wait has timed out, and is still waiting.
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
