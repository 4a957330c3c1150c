#include "anomaly/nonfinite/deferred/journal.h"

#include <algorithm>
#include <chrono>
#include <mutex>
#include <ranges>
#include <utility>

#include "anomaly/base/frontend.h"
#include "anomaly/base/per_thread.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/nonfinite/collectives.h"
#include "anomaly/nonfinite/deferred/deferral.h"
#include "anomaly/nonfinite/deferred/inbox.h"
#include "anomaly/nonfinite/deferred/judge.h"
#include "anomaly/nonfinite/deferred/readings.h"
#include "anomaly/nonfinite/deferred/rerun.h"
#include "anomaly/record/log.h"
#include "anomaly/record/node_trace.h"
#include "anomaly/record/thread_log.h"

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

// A backend's own thread, which has no stack, does the work of a collective that has its entry.
bool is_backends_own(const Entry& entry) {
  return has_peers() && entry.purpose == Purpose::Op && !entry.context.live &&
         !entry.context.in_backward;
}

class Journal {
 public:
  // Each assertion looks only at what is new since the one before, or a loop would be quadratic.
  void scan_living_behind(Ticket gate, bool is_for_loss) {
    const std::uint64_t after = is_for_loss ? loss_scanned_at_ : gate_scanned_at_;
    gate_scanned_at_ = latest_tick();
    if (is_for_loss) loss_scanned_at_ = gate_scanned_at_;
    if (gate == 0 || scans_each_result()) return;
    static const OpInfo& reader = pseudo_op("a gated scan");
    hand_in(read_tensors(living_tensors(entries, after), reader, Purpose::Gated, gate));
  }

  // A healthy step never comes here, so its deferred ops are never read.
  void read_log(std::uint64_t until) {
    take_deferred_ops(until, [&](const OpRecord& record, StorageIdentities& storages) {
      entries.emplace_back(entry_of(record, storages))->is_settled = true;
    });
    std::erase_if(entries, [](const auto& each) { return is_backends_own(*each); });
    std::ranges::stable_sort(entries, {}, &Entry::tick);
    unsettled_ = 0;
  }

  void settle() {
    const std::uint64_t now = latest_tick();
    take_handed_in(entries);
    std::vector<Entry*> fresh;
    for (; unsettled_ < entries.size(); ++unsettled_) {
      if (!std::exchange(entries[unsettled_]->is_settled, true))
        fresh.push_back(entries[unsettled_].get());
    }
    const auto has_tickets = [](const auto& entry) {
      return std::ranges::any_of(entry->uses, &Use::ticket);
    };
    const bool have_run =
        std::ranges::none_of(fresh, has_tickets) || accelerator().wait_for_scans();
    bool is_any_bad = false;
    bool is_harm = false;
    bool has_sent_gradients = false;
    for (const auto& entry : fresh) {
      if (!collect(*entry, have_run)) continue;
      is_any_bad = true;
      is_harm |= entry->purpose == Purpose::Harm || entry->purpose == Purpose::Assertion;
      has_sent_gradients |= entry->op->has(kShards);
    }
    std::erase_if(fresh, [](const Entry* each) { return is_backends_own(*each); });
    if (is_any_bad) {
      const bool is_routine = !is_harm && expects_overflow();
      is_harm |= has_sent_gradients && !is_routine;
      read_log(now);
      ++judgements;
      Allowance& allowance = is_harm ? for_harm_ : for_upkeep_;
      const Clock::time_point deadline = allowance.begin();
      judge(entries, {is_harm, have_run, is_routine ? Clock::time_point() : deadline});
      allowance.end();
    }
    for (const auto& entry : fresh) {
      drop_stale_marks(*entry);
      if (entry->answers) answer(*entry, have_run);
    }
  }

  void end(std::span<const at::Tensor> gradients) {
    static const OpInfo& reader = pseudo_op("the optimizer");
    const std::uint64_t now = latest_tick();
    take_handed_in(entries);
    {
      const Survivors survivors = find_survivors(entries, gradients);
      if (!survivors.gradients.empty())
        hand_in(read_tensors(survivors.gradients, reader,
                             expects_overflow() ? Purpose::Scaled : Purpose::Harm));
      if (!survivors.others.empty())
        hand_in(read_tensors(survivors.others, reader, Purpose::Upkeep));
    }
    settle();
    entries.clear();
    unsettled_ = 0;
    judgements = 0;
    close_journal(now);
    if (std::exchange(has_seen_huge_value_, false)) scan_next_steps();
  }

  Entries entries;
  std::optional<Rejection> rejection;
  int judgements = 0;

 private:
  bool expects_overflow() const {
    return std::ranges::any_of(entries,
                               [](const auto& each) { return each->purpose == Purpose::Scaled; });
  }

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
      has_seen_huge_value_ |= answer && answer->found.is_huge &&
                              (entry.purpose == Purpose::Harm || entry.purpose == Purpose::Scaled);
    }
    entry.answers->are_in = true;
    if (entry.purpose != Purpose::Assertion || have_run || rejection || !entry.uses[0].origins)
      return;
    if (OriginPtr origin = entry.uses[0].origins->best())
      rejection = {origin, origin->kind, entry.context, entry.uses[0].view.device()};
  }

  std::size_t unsettled_ = 0;  // All entries before this position are settled.
  std::uint64_t gate_scanned_at_ = 0;
  std::uint64_t loss_scanned_at_ = 0;
  bool has_seen_huge_value_ = false;
  Allowance for_harm_{Seconds(60), 0.01};
  Allowance for_upkeep_{Seconds(2), 0.001};
};

// Unlike `Locked`, this lock is only ever waited for without the GIL, so its holder may take that.
struct LockedJournal {
  std::mutex mutex;
  Journal journal;
};

LockedJournal* shared_journal = new LockedJournal();

// The thread that held the lock does not exist in a forked child.
[[maybe_unused]] const bool begins_journal_in_child = on_fork([] {
  shared_journal = new LockedJournal();
  stop_holding(latest_tick());
});

// The judge itself may be behind a second run, whose ops are all scanned at once.
void with_journal_locked(const std::function<void(Journal&)>& work) {
  if (thread_state().second_run != nullptr) return;
  frontend().run_unlocked([&] {
    accelerator().beside_captures([&] {
      const std::lock_guard lock(shared_journal->mutex);
      take_handed_in(shared_journal->journal.entries);
      work(shared_journal->journal);
    });
  });
}

struct Drawing {
  std::optional<at::Generator> generator;
};

std::vector<at::Tensor> living_results(const auto& in_order, const EntryTest& matches) {
  std::vector<at::Tensor> living;
  if (!has_entries()) return living;
  with_journal_locked([&](Journal& journal) {
    journal.read_log(latest_tick());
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

// Only this tells a rank that has made a bad value from one that has received it.
void scan_what_is_sent(const Call& call) {
  std::vector<at::Tensor> sent;
  for (const Operand& operand : call.operands) {
    const auto memory = is_sent(call, operand) ? memory_of(*operand.tensor) : std::nullopt;
    if (memory && memory->is_floating()) sent.push_back(*operand.tensor);
  }
  if (computes_with_peers() && !sent.empty() && !call.op.is(Math::Broadcast))
    hand_in(read_tensors(sent, call.op, Purpose::Upkeep));
}

}  // namespace

void prepare_entry(const Call& call) {
  if (!is_written_down(call)) return;
  if (call.op.is(Special::Collective)) return scan_what_is_sent(call);
  if (call.op.is_seeded) per_thread<Drawing>().generator = copy_generator(call);
  if (!call.op.has(kAssertsFinite) || !call.reads_device()) return;
  std::unique_ptr<Entry> reading =
      read_tensors({call.operands[0].tensor, 1}, call.op, Purpose::Assertion);
  const Ticket gate = reading->uses[0].ticket;
  hand_in(std::move(reading));
  with_journal_locked([&](Journal& journal) { journal.scan_living_behind(gate, false); });
}

void add_entry(Call& call, const Arguments& arguments, std::span<const WeakView> unheld) {
  std::unique_ptr<Entry> entry = entry_of(call, arguments, unheld);
  if (call.op.is_seeded)
    entry->generator = std::exchange(per_thread<Drawing>().generator, std::nullopt);
  scan_with_op(*entry, call);
  hand_in(std::move(entry));
}

void end_long_journal() {
  if (accelerator().is_capturing_anywhere()) return;
  thread_state().is_journal_too_long = false;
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

void scan_losses_before_backward(std::span<const at::Tensor> losses, const OpInfo& reader) {
  if (scans_each_result() || losses.empty() || !is_journaled(losses[0]) ||
      accelerator().is_capturing(losses[0].device()))
    return;
  std::unique_ptr<Entry> reading = read_tensors(losses, reader, Purpose::Harm);
  const Ticket gate = reading->uses[0].ticket;
  const bool is_bad = std::ranges::any_of(reading->uses, &Use::is_bad);
  hand_in(std::move(reading));
  with_journal_locked([&](Journal& journal) {
    journal.scan_living_behind(gate, true);
    if (is_bad) journal.settle();
  });
}

void settle_journal() {
  if (has_entries()) with_journal_locked([](Journal& journal) { journal.settle(); });
}

void update_marks(const at::Tensor& tensor, Purpose purpose) {
  if (is_journaled(tensor)) trace_now({&tensor, 1}, purpose);
}

void trace_now(std::span<const at::Tensor> tensors, Purpose purpose) {
  static const OpInfo& reader = pseudo_op("the program");
  // Each judgement goes through the whole journal, so a loop that reads bad values gets short ones.
  constexpr int kMaxJudgements = 4;
  if (thread_state().second_run != nullptr) return;
  start_reading(tensors, reader, purpose);
  with_journal_locked([](Journal& journal) {
    journal.settle();
    if (journal.judgements >= kMaxJudgements && !accelerator().is_capturing_anywhere())
      journal.end({});
  });
}

void end_journal(std::span<const at::Tensor> gradients) {
  // A wait would spoil a graph that is being captured.
  if (has_entries() && !accelerator().is_capturing_anywhere())
    with_journal_locked([&](Journal& journal) { journal.end(gradients); });
}

std::size_t journal_length() {
  std::size_t length = 0;
  with_journal_locked([&](Journal& journal) {
    journal.read_log(latest_tick());
    length = journal.entries.size();
  });
  return length;
}

std::vector<at::Tensor> first_results(const EntryTest& matches) {
  return living_results(std::views::all, matches);
}

std::vector<at::Tensor> latest_results(const EntryTest& matches) {
  return living_results(std::views::reverse, matches);
}

std::optional<Rejection> find_rejection() {
  std::optional<Rejection> rejection;
  with_journal_locked([&](Journal& journal) {
    journal.settle();
    rejection = std::exchange(journal.rejection, std::nullopt);
  });
  return rejection;
}

}  // namespace torchblame::detail
