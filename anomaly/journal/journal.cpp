#include "anomaly/journal/journal.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <mutex>
#include <ranges>
#include <utility>

#include "anomaly/base/frontend.h"
#include "anomaly/base/per_thread.h"
#include "anomaly/journal/inbox.h"
#include "anomaly/journal/judge.h"
#include "anomaly/journal/readings.h"
#include "anomaly/journal/rerun.h"

namespace torchblame::detail {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// Recomputing may take a fixed time, and beyond that a share of the time that the process has run.
class Allowance {
 public:
  Allowance(Seconds most, double share) : most_(most), left_(most), share_(share) {}

  Clock::time_point begin() {
    const Clock::time_point now = Clock::now();
    left_ = std::min<Seconds>(most_, left_ + (share_ * (now - std::exchange(since_, now))));
    return now + std::chrono::duration_cast<Clock::duration>(left_);
  }

  void end() {
    const Clock::time_point now = Clock::now();
    left_ = std::max(Seconds(0), left_ - Seconds(now - std::exchange(since_, now)));
  }

 private:
  Seconds most_;
  Seconds left_;
  double share_;
  Clock::time_point since_ = Clock::now();
};

class Journal {
 public:
  // Each assertion looks only at what is new since the one before, or a loop would be quadratic.
  void scan_living_behind(Ticket gate, bool is_for_loss) {
    const std::size_t first = std::min(is_for_loss ? since_loss_ : since_gate_, entries.size());
    since_gate_ = entries.size();
    if (is_for_loss) since_loss_ = entries.size();
    if (gate == 0 || scans_each_result()) return;
    static const OpInfo& reader = pseudo_op("a gated scan");
    hand_in(read_tensors(living_tensors(std::span(entries).subspan(first)), reader, Purpose::Gated,
                         gate));
  }

  void settle() {
    take_handed_in(entries);
    const auto fresh = std::span(entries).subspan(std::exchange(settled_, entries.size()));
    const auto has_tickets = [](const auto& entry) {
      return std::ranges::any_of(entry->uses, &Use::ticket);
    };
    const bool have_run =
        std::ranges::none_of(fresh, has_tickets) || accelerator().wait_for_scans();
    bool is_any_bad = false;
    bool is_harm = false;
    for (const auto& entry : fresh) {
      if (!collect(*entry, have_run)) continue;
      is_any_bad = true;
      is_harm |= entry->purpose == Purpose::Harm || entry->purpose == Purpose::Assertion;
    }
    if (is_any_bad) {
      Allowance& allowance = is_harm ? for_harm_ : for_upkeep_;
      judge(entries, {is_harm, have_run, allowance.begin()});
      allowance.end();
    }
    for (const auto& entry : fresh) {
      drop_stale_marks(*entry);
      if (entry->answers) answer(*entry, have_run);
    }
  }

  void end(std::span<const at::Tensor> gradients) {
    static const OpInfo& reader = pseudo_op("the optimizer");
    {
      const Survivors survivors = find_survivors(entries, gradients);
      if (!survivors.gradients.empty())
        hand_in(read_tensors(survivors.gradients, reader, Purpose::Harm));
      if (!survivors.others.empty())
        hand_in(read_tensors(survivors.others, reader, Purpose::Upkeep));
    }
    settle();
    recycle(entries);
    settled_ = since_gate_ = since_loss_ = 0;
    if (std::exchange(has_seen_huge_value_, false)) scan_next_steps();
  }

  Entries entries;
  std::optional<Rejection> rejection;

 private:
  // The result is true if the entry has a bad value. What a dead context has found still holds.
  bool collect(Entry& entry, bool have_run) {
    for (std::size_t i = 0; i < entry.uses.size(); ++i) {
      Use& use = entry.uses[i];
      if (use.ticket == 0) continue;
      const auto found =
          accelerator().result_of(use.ticket, use.view.type(), entry.purpose == Purpose::Gated);
      if (found) use.kinds = found->kinds;
      if (found && have_run && entry.answers) entry.answers->each[i].emplace(*found);
    }
    return std::ranges::any_of(entry.uses, &Use::is_bad);
  }

  void answer(const Entry& entry, bool have_run) {
    for (std::size_t i = 0; i < entry.uses.size(); ++i) {
      auto& answer = entry.answers->each[i];
      if (answer && entry.uses[i].origins) answer->origins = *entry.uses[i].origins;
      has_seen_huge_value_ |= answer && answer->found.is_huge && entry.purpose == Purpose::Harm;
    }
    entry.answers->are_in = true;
    if (entry.purpose != Purpose::Assertion || have_run || rejection || !entry.uses[0].origins)
      return;
    if (OriginPtr origin = entry.uses[0].origins->best())
      rejection = {origin, origin->kind, entry.context, entry.uses[0].view.device()};
  }

  std::size_t settled_ = 0;  // These three count entries.
  std::size_t since_gate_ = 0;
  std::size_t since_loss_ = 0;
  bool has_seen_huge_value_ = false;
  Allowance for_harm_{Seconds(60), 0.01};
  Allowance for_upkeep_{Seconds(2), 0.001};
};

// Unlike `Locked`, this lock is only ever waited for without the GIL, so its holder may take that.
struct Desk {
  std::mutex mutex;
  Journal journal;
};

Desk* desk = new Desk();

// The thread that held the lock does not exist in a forked child.
[[maybe_unused]] const int desk_fork_handler =
    pthread_atfork(nullptr, nullptr, [] { desk = new Desk(); });

void at_desk(const std::function<void(Journal&)>& work) {
  frontend().run_unlocked([&] {
    accelerator().beside_captures([&] {
      const std::lock_guard lock(desk->mutex);
      take_handed_in(desk->journal.entries);
      work(desk->journal);
    });
  });
}

struct Drawing {
  std::optional<at::Generator> generator;
};

bool is_written_down(const Call& call) {
  const auto is_on_gpu = [](const Operand& each) { return each.tensor->is_cuda(); };
  for (const std::span<const Operand> tensors :
       {std::span<const Operand>(call.operands), std::span<const Operand>(call.results)}) {
    if (const auto found = std::ranges::find_if(tensors, is_on_gpu); found != tensors.end()) {
      const c10::Device device = found->tensor->device();
      return accelerator().can_scan(device) && !accelerator().is_capturing(device);
    }
  }
  const auto& tensors =
      call.results.empty() ? std::span<const Operand>(call.operands) : call.results;
  return is_cpu_journaled() && !tensors.empty() && tensors[0].tensor->is_cpu();
}

std::vector<at::Tensor> living_results(const auto& in_order, const EntryTest& matches) {
  std::vector<at::Tensor> living;
  if (!has_entries()) return living;
  at_desk([&](Journal& journal) {
    for (const auto& entry : journal.entries | in_order) {
      if (entry->purpose != Purpose::Op || !matches(*entry)) continue;
      for (const Use& result : entry->results()) {
        if (at::Tensor tensor = result.view.lock(); tensor.defined())
          living.push_back(std::move(tensor));
      }
      return;
    }
  });
  return living;
}

}  // namespace

void prepare_entry(const Call& call) {
  if (!is_written_down(call)) return;
  if (call.op.is_seeded) per_thread<Drawing>().generator = copy_generator(call);
  if (!call.op.has(kAssertsFinite) || !call.reads_device()) return;
  std::unique_ptr<Entry> reading =
      read_tensors({call.operands[0].tensor, 1}, call.op, Purpose::Assertion);
  const Ticket gate = reading->uses[0].ticket;
  hand_in(std::move(reading));
  at_desk([&](Journal& journal) { journal.scan_living_behind(gate, false); });
}

void write_down(const Call& call, std::span<c10::IValue> arguments,
                std::span<const WeakView> unheld) {
  if (!is_written_down(call)) return;
  std::unique_ptr<Entry> entry = blank_entry();
  describe_call(*entry, call, arguments, unheld);
  if (call.op.is_seeded)
    entry->generator = std::exchange(per_thread<Drawing>().generator, std::nullopt);
  scan_with_op(*entry, call);
  if (!hand_in(std::move(entry)) || accelerator().is_capturing_anywhere()) return;
  // A program that only infers would otherwise have each op scanned for good.
  stop_scanning_steps();
  end_journal();
}

std::shared_ptr<const Answers> start_reading(std::span<const at::Tensor> tensors,
                                             const OpInfo& reader, Purpose purpose) {
  std::unique_ptr<Entry> reading = read_tensors(tensors, reader, purpose);
  std::shared_ptr<const Answers> answers = reading->answers;
  hand_in(std::move(reading));
  return answers;
}

void secure_evidence(std::span<const at::Tensor> losses, const OpInfo& reader) {
  if (scans_each_result() || losses.empty() || !is_journaled(losses[0]) ||
      accelerator().is_capturing(losses[0].device()))
    return;
  std::unique_ptr<Entry> reading = read_tensors(losses, reader, Purpose::Harm);
  const Ticket gate = reading->uses[0].ticket;
  const bool is_bad = std::ranges::any_of(reading->uses, &Use::is_bad);
  hand_in(std::move(reading));
  at_desk([&](Journal& journal) {
    journal.scan_living_behind(gate, true);
    if (is_bad) journal.settle();
  });
}

void settle_journal() {
  if (has_entries()) at_desk([](Journal& journal) { journal.settle(); });
}

void trace_now(std::span<const at::Tensor> tensors, Purpose purpose) {
  static const OpInfo& reader = pseudo_op("the program");
  start_reading(tensors, reader, purpose);
  settle_journal();
}

void end_journal(std::span<const at::Tensor> gradients) {
  // A wait would spoil a graph that is being captured.
  if (has_entries() && !accelerator().is_capturing_anywhere())
    at_desk([&](Journal& journal) { journal.end(gradients); });
}

std::vector<at::Tensor> first_results(const EntryTest& matches) {
  return living_results(std::views::all, matches);
}

std::vector<at::Tensor> latest_results(const EntryTest& matches) {
  return living_results(std::views::reverse, matches);
}

std::optional<Rejection> find_rejection() {
  std::optional<Rejection> rejection;
  at_desk([&](Journal& journal) {
    journal.settle();
    rejection = std::exchange(journal.rejection, std::nullopt);
  });
  return rejection;
}

}  // namespace torchblame::detail
