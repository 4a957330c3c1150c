#include "anomaly/nonfinite/deferred/judge.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "anomaly/nonfinite/call_probe.h"
#include "anomaly/nonfinite/collectives.h"
#include "anomaly/nonfinite/deferred/candidates.h"
#include "anomaly/nonfinite/deferred/entry_probe.h"
#include "anomaly/nonfinite/deferred/recompute.h"
#include "anomaly/nonfinite/deferred/rerun.h"
#include "anomaly/nonfinite/deferred/scans.h"

namespace torchblame::detail {
namespace {

class Judge {
 public:
  Judge(const Entries& entries, const Effort& effort) : flow_(entries), effort_(effort) {}

  void run() {
    find_suspects();
    if (scan_what_is_left()) find_suspects();
    Recomputation values(flow_, wanted_);
    for (std::size_t index = 0; index < flow_.size(); ++index) {
      if (!effort_.has_devices || std::chrono::steady_clock::now() >= effort_.deadline)
        values.stop();
      if (values.is_needed(index)) judge_entry(index, values);
      drop_stale_marks(flow_.entry(index));
      values.release(index);
    }
  }

 private:
  // The suspects are the uses that are not known to be finite, from the bad ones backwards.
  void find_suspects() {
    suspects_.clear();
    unknown_.clear();
    wanted_.assign(flow_.size(), false);
    std::vector<Spot> queue;
    for (std::size_t index = 0; index < flow_.size(); ++index) {
      for (Use& use : flow_.entry(index).uses) {
        if (use.is_bad() && !use.origins) queue.push_back({index, &use});
      }
    }
    while (!queue.empty()) {
      const Spot spot = queue.back();
      queue.pop_back();
      flow_.infer(spot);
      if (spot.use->kinds == 0 || spot.use->origins || !suspects_.insert(spot.use).second) continue;
      wanted_[spot.entry] = true;
      Entry& entry = flow_.entry(spot.entry);
      if (!spot.use->kinds && !spot.use->holds_padding &&
          (spot.use->is_result || !is_sampled(entry, *spot.use)))
        unknown_.push_back(spot);
      if (spot.use->is_result) {
        for (Use* operand : entry.feeding(*spot.use)) queue.push_back({spot.entry, operand});
      } else {
        std::ranges::copy(flow_.sources_of(spot).writes, std::back_inserter(queue));
      }
    }
  }

  bool scan_what_is_left() {
    std::erase_if(unknown_,
                  [&](Spot spot) { return !flow_.is_current(spot) || !is_readable(*spot.use); });
    std::vector<at::Tensor> tensors;
    for (const Spot& spot : unknown_) tensors.push_back(spot.use->view.lock());
    const auto found = scan_now(tensors);
    for (std::size_t i = 0; i < found.size(); ++i) {
      unknown_[i].use->kinds = found[i];
      unknown_[i].use->basis = Basis::Inferred;
    }
    return !found.empty();
  }

  bool is_readable(const Use& use) const {
    return effort_.has_devices || use.view.device().is_cpu();
  }

  void judge_entry(std::size_t index, Recomputation& values) {
    Entry& entry = flow_.entry(index);
    std::vector<at::Tensor> tensors = values.operands_of(index);
    if (wanted_[index]) read(index, entry.operands(), tensors, values);
    // The ops inside a compiled graph would take an operand without marks for one from outside.
    for (Use& operand : entry.compiled ? entry.operands() : std::span<Use>()) {
      if (operand.is_bad() && !operand.origins) mark_by_guess({index, &operand});
    }
    std::vector<at::Tensor> results = values.results_of(index, tensors);
    if (!wanted_[index]) return;
    read(index, entry.results(), results, values);
    if (std::ranges::none_of(entry.uses, &Use::is_bad)) return;
    std::ranges::move(results, std::back_inserter(tensors));
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const Use& use = entry.uses[i];
      const bool is_overwritten = !use.is_result && use.access != Access::Read;
      if (is_overwritten || !is_readable(use) || (is_refuted_ && values.has_made(tensors[i])))
        tensors[i].reset();
    }
    EntryCall call(entry, tensors);
    for (Use& use : entry.uses) {
      if (use.is_number && use.origins) add_mark(use.view.region(), kNaN, (*use.origins)[kNaN]);
      if (!use.is_bad() || use.origins) continue;
      use.is_result ? judge_result({index, &use}, call) : judge_operand({index, &use}, call);
    }
  }

  // Learns the kinds of the suspects among `uses`. Those that are known test the recomputation.
  void read(std::size_t index, std::span<Use> uses, std::vector<at::Tensor>& tensors,
            Recomputation& values) {
    std::vector<at::Tensor> unread(tensors.size());
    for (std::size_t i = 0; i < uses.size(); ++i) {
      Use& use = uses[i];
      if (!suspects_.contains(&use) || use.holds_padding) continue;
      flow_.infer({index, &use});
      const bool is_test = use.is_result && tensors[i].defined() && values.has_made(tensors[i]);
      const bool is_worth_it = use.is_result || !is_sampled(flow_.entry(index), use);
      if (is_readable(use) && (use.kinds ? is_test : is_worth_it)) unread[i] = tensors[i];
    }
    const auto found = scan_now(unread);
    for (std::size_t i = 0; i < uses.size(); ++i) {
      Use& use = uses[i];
      if (!found[i]) continue;
      if (!use.kinds) {
        use.kinds = found[i];
        use.basis = use.constant.empty() ? Basis::Recomputed : Basis::Scanned;
      } else if (use.is_bad() != (found[i] != 0)) {
        std::ranges::fill(tensors, at::Tensor());
        return distrust(values);
      }
    }
  }

  // Something unseen has written to a tensor, or an op does not repeat itself.
  void distrust(Recomputation& values) {
    is_refuted_ = true;
    values.stop();
    for (std::size_t index = 0; index < flow_.size(); ++index) {
      for (Use& use : flow_.entry(index).uses) {
        if (use.basis != Basis::Recomputed) continue;
        use.kinds.reset();
        use.origins.reset();
      }
    }
  }

  void mark_by_guess(Spot spot) const {
    const Region& region = spot.use->view.region();
    const Origins marked = marks_in(region);
    for (const NonFinite kind : kEachKind) {
      if ((*spot.use->kinds & kind) == 0 || marked[kind]) continue;
      if (const OriginPtr origin = guess_origin(flow_, spot, kind, is_refuted_).origin)
        add_mark(region, kind, origin);
    }
  }

  void judge_operand(Spot spot, EntryCall& call) const {
    Use& use = *spot.use;
    const Region& region = use.view.region();
    mark_by_guess(spot);
    const Purpose purpose = call.entry.purpose;
    // A value from outside is blamed on the first op that takes it in, so nothing else may claim
    // it.
    const bool takes_it_in =
        purpose == Purpose::Op ? std::ranges::any_of(call.entry.results(),
                                                     [](const Use& each) {
                                                       return each.is_floating() && each.kinds != 0;
                                                     })
                               : purpose != Purpose::Upkeep && purpose != Purpose::Gated;
    EntryProbe probe(call, use, {&use}, effort_.is_for_harm);
    use.origins = std::make_shared<Origins>(
        takes_it_in && use.access == Access::Read
            ? origins_on_arrival(region, *use.kinds, *call.entry.op, probe)
            : marks_in(region));
    if (purpose != Purpose::Op && call.entry.op->has(kShards))
      note_sent_gradients(*use.origins, call.entry.context);
  }

  void judge_result(Spot spot, EntryCall& call) const {
    Use& use = *spot.use;
    Entry& entry = call.entry;
    Origins presumed;
    if (!entry.born_inside.empty() && !is_refuted_)
      presumed = entry.born_inside[static_cast<std::size_t>(&use - entry.results().data())];
    Kinds kinds = *use.kinds;
    for (const NonFinite kind : kEachKind) {
      if ((kinds & kind) == 0 || presumed[kind]) continue;
      const Guess guessed = guess_origin(flow_, spot, kind, is_refuted_);
      presumed[kind] = guessed.origin;
      if (guessed.is_from_outside) kinds &= ~kind;
    }
    if (entry.op->special == Special::Collective) presume_received(entry, use, presumed);
    EntryProbe probe(call, use, entry.feeding(use), effort_.is_for_harm);
    Event event = event_of(call.call(), call.operand_for(use));
    event.inputs = probe.inputs();
    event.output.region = use.view.region();
    event.output.kinds = kinds;
    event.excused = entry.is_excused;
    event.presumed = &presumed;
    use.origins = std::make_shared<Origins>(attribute(event, probe));
    if (entry.op->family == Family::Factorization && use.origins->kinds() != 0)
      note_sighting({.origin = use.origins->best(), .trace = entry.context.live});
  }

  static void presume_received(Entry& entry, const Use& target, Origins& presumed) {
    Origins sent = presumed;
    for (const Use* operand : entry.feeding(target)) {
      if (operand->origins) sent.offer(*operand->origins);
    }
    presumed = origins_after_collective(sent, *entry.op, entry.context);
    expect_collective(target.view.region(), presumed);
  }

  Flow flow_;
  const Effort& effort_;
  std::unordered_set<const Use*> suspects_;
  std::vector<Spot> unknown_;
  std::vector<bool> wanted_;
  bool is_refuted_ = false;
};

}  // namespace

void drop_stale_marks(Entry& entry) {
  for (Use& use : entry.purpose == Purpose::Op ? entry.results() : entry.operands()) {
    if (use.kinds == 0 && !std::exchange(use.has_dropped_marks, true))
      replace_marks(use.view.region(), {});
  }
}

void judge(const Entries& entries, const Effort& effort) {
  const Unnoticed unnoticed;
  Judge(entries, effort).run();
}

void judge_at_once(Call& call, const Arguments& arguments) {
  Entries entries;
  Entry& entry = *entries.emplace_back(entry_of(call, arguments, {}));
  std::vector<at::Tensor> results;
  for (const Use& result : entry.results())
    results.push_back(result.is_floating() ? *call.results[results.size()].tensor : at::Tensor());
  const auto found = scan_now(results);
  for (std::size_t i = 0; i < found.size(); ++i) entry.results()[i].kinds = found[i];
  judge(entries, {.is_for_harm = true});
}

}  // namespace torchblame::detail
