#include "anomaly/nonfinite/deferred/readings.h"

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <ranges>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "anomaly/base/blocks.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/base/switches.h"
#include "anomaly/nonfinite/call_probe.h"
#include "anomaly/nonfinite/collectives.h"
#include "anomaly/nonfinite/deferred/candidates.h"
#include "anomaly/nonfinite/deferred/inbox.h"
#include "anomaly/nonfinite/deferred/scans.h"
#include "anomaly/nonfinite/unscanned.h"
#include "anomaly/record/log.h"
#include "anomaly/record/node_trace.h"

namespace torchblame::detail {
namespace {

constexpr std::int64_t kSmallBytes = 1 << 20;
constexpr std::size_t kLargestScannedSoftmax = std::size_t{1} << 25;

// Each of these is among the journal's uses, which keep its id from being used again.
struct ScannedStorages : ska::flat_hash_set<StorageId> {};

void take_scan(Use& use, const StartedScan& started) {
  use.ticket = started.ticket;
  if (started.found) use.kinds = started.found->kinds;
}

bool is_small(const Use& use) {
  return use.view.region().end - use.view.region().begin <= kSmallBytes;
}

// A write of a few rows must not cost a scan of the table that they are in.
bool is_sparse_write(const Entry& entry, const Use& use) {
  return use.access == Access::Update && !is_small(use) &&
         (entry.op->takes_indices() || !std::ranges::all_of(entry.uses, &Use::is_plain));
}

bool is_whole(const Use& use) {
  const Region& region = use.view.region();
  return region.dense && std::cmp_equal(region.end - region.begin, use.view.storage_bytes());
}

// The scan of a whole storage speaks for each later read of it, or of a part of it.
bool is_first_read(const Use& use) {
  const StorageId storage = use.view.storage().id();
  const Locked<ScannedStorages> scanned;
  return is_whole(use) ? scanned->insert(storage).second : scanned->count(storage) == 0;
}

// What these ops make is freed or overwritten at once, and they are few.
bool is_likely_culprit(Entry& entry) {
  if (entry.is_in_optimizer)
    return !entry.results().empty() && entry.results()[0].view.type() == c10::kHalf;
  if (entry.context.in_backward) return is_singular(entry);
  // What has come from other ranks cannot be computed again, and neither can what follows from it.
  return computes_with_peers() &&
         (is_singular(entry) || (entry.op->is(Family::Softmax) &&
                                 entry.uses[0].view.storage_bytes() <= kLargestScannedSoftmax));
}

// A collective or another stream may still be writing, and a CUDA graph may have used the memory
// again.
bool is_safe_to_scan(const Entry& entry, const Use& use) {
  return !entry.op->is(Special::Collective) && entry.is_on_current_stream(use.view.device()) &&
         (!use.is_shared || use.view.device().is_cpu());
}

bool is_worth_scanning(const Entry& entry, const Use& use) {
  // Bad state spoils the weights, which are scanned. An overflow in it does not, but that takes a
  // huge gradient or float16, and then the optimizer's ops are scanned as they run.
  if (entry.is_in_optimizer || !is_safe_to_scan(entry, use)) return false;
  return is_small(use) || (use.access != Access::Read && !is_sparse_write(entry, use));
}

std::vector<const Entry*> in_order_of_time(const Entries& some, const Entries& others) {
  std::vector<const Entry*> all;
  for (const Entries* entries : {&some, &others}) {
    for (const auto& entry : *entries) all.push_back(entry.get());
  }
  std::ranges::stable_sort(all, {}, &Entry::tick);
  return all;
}

// An entry for each write in the log to a living storage, unless a later one has covered that.
Entries living_writes() {
  Entries writes;
  ska::flat_hash_map<const void*, std::uint64_t> covered_at;
  each_living_deferred([&](const OpRecord& op, const TensorRecord& tensor) {
    if (!op.is_result(tensor) || encoding_of(tensor.type) == nullptr) return;
    std::uint64_t& covered = covered_at[tensor.storage];
    if (covered > op.tick) return;
    writes.push_back(entry_of(op, tensor));
    if (is_whole(writes.back()->uses[0])) covered = op.tick;
  });
  return writes;
}

}  // namespace

std::unique_ptr<Entry> read_tensors(std::span<const at::Tensor> tensors, const OpInfo& reader,
                                    Purpose purpose, Ticket gate) {
  auto entry = std::make_unique<Entry>();
  entry->op = &reader;
  entry->purpose = purpose;
  entry->is_excused = is_ignoring();
  entry->context = current_context();
  entry->tick = next_tick();
  const auto on_device = std::ranges::find_if(tensors, &at::Tensor::is_cuda);
  if (on_device != tensors.end()) entry->stream = current_stream_id(on_device->device());
  entry->uses.reserve(tensors.size());
  entry->operand_count = tensors.size();
  entry->answers = std::make_shared<Answers>();
  entry->answers->each.resize(tensors.size());
  const bool is_alarming =
      purpose == Purpose::Harm || purpose == Purpose::Scaled || purpose == Purpose::Assertion;
  const std::vector<StartedScan> started = start_scans(tensors, {is_alarming, gate});
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    Use& use = entry->uses.emplace_back(Operand{&tensors[i], kNoColumn, 0, Access::Read});
    take_scan(use, started[i]);
    if (started[i].found) entry->answers->each[i].emplace(*started[i].found);
    if (auto function = is_alarming ? custom_function_of(tensors[i]) : std::nullopt)
      use.function = std::make_shared<Context>(std::move(*function));
  }
  return entry;
}

void scan_with_op(Entry& entry, const Call& call) {
  const bool scans_all = scans_each_result();
  if (call.op.special == Special::Collective || !(scans_all || is_likely_culprit(entry))) return;
  std::vector<at::Tensor> tensors;
  std::vector<Use*> uses;
  const auto add = [&](Use& use, const Operand& operand) {
    tensors.push_back(*operand.tensor);
    uses.push_back(&use);
  };
  const std::span<Use> operands = entry.operands().last(call.operands.size());
  for (std::size_t i = 0; i < operands.size(); ++i) {
    Use& use = operands[i];
    if (use.is_floating() && use.access == Access::Read && !use.is_number &&
        !is_sampled(entry, use) && (!scans_all || is_first_read(use))) {
      add(use, call.operands[i]);
    }
  }
  for (std::size_t i = 0; i < call.results.size(); ++i) {
    Use& use = entry.results()[i];
    if (!use.is_floating() || is_sparse_write(entry, use)) continue;
    if (scans_all) is_first_read(use);
    add(use, call.results[i]);
  }
  const std::vector<StartedScan> started = start_scans(tensors);
  for (std::size_t i = 0; i < uses.size(); ++i) take_scan(*uses[i], started[i]);
}

std::vector<at::Tensor> living_tensors(const Entries& entries, std::uint64_t after) {
  Entries logged;
  each_living_deferred([&](const OpRecord& op, const TensorRecord& tensor) {
    if (op.tick > after && encoding_of(tensor.type) != nullptr &&
        !tensor.has(TensorRecord::kIsLeaf | TensorRecord::kViewsLeaf) &&
        (op.is_result(tensor) || op.results().empty() ||
         !is_sampled(*op.op, tensor.numel(), op.results().front().numel())))
      logged.push_back(entry_of(op, tensor));
  });
  std::vector<at::Tensor> living;
  std::unordered_set<StorageId> seen;
  const std::vector<const Entry*> all = in_order_of_time(entries, logged);
  // Nobody waits for this scan, so it leaves out whatever another stream has touched.
  for (const Entry* entry : all) {
    for (const Use& use : entry->uses) {
      if (entry->purpose == Purpose::Op && (use.holds_padding || !is_safe_to_scan(*entry, use)))
        seen.insert(use.view.storage().id());
    }
  }
  for (const Entry* entry : all) {
    if (entry->tick <= after || entry->purpose != Purpose::Op || entry->is_in_optimizer) continue;
    for (const Use& use : entry->uses) {
      if (use.is_floating() && !use.is_parameter && use.view.region().dense &&
          !use.view.device().is_cpu() && is_alive(use.view.storage()) &&
          !is_sparse_write(*entry, use) && (use.is_result || !is_sampled(*entry, use)) &&
          seen.insert(use.view.storage().id()).second) {
        if (at::Tensor tensor = use.view.lock(); tensor.defined())
          living.push_back(std::move(tensor));
      }
    }
  }
  return living;
}

std::vector<at::Tensor> without_large_tables(std::span<const at::Tensor> weights) {
  std::vector<at::Tensor> rest(weights.begin(), weights.end());
  // A sparse gradient has been scanned, and only in float16 does a step on a finite one often fail.
  std::erase_if(rest, [](const at::Tensor& weight) {
    return weight.grad().defined() && weight.grad().is_sparse() && !weight.is_sparse() &&
           weight.scalar_type() != c10::kHalf && std::cmp_greater(weight.nbytes(), kSmallBytes);
  });
  return rest;
}

Survivors find_survivors(const Entries& entries, std::span<const at::Tensor> gradients) {
  Locked<ScannedStorages>()->clear();
  // This comes first, as it gives identities to the storages that only the log has known.
  const Entries logged = living_writes();
  std::unordered_set<StorageId> of_gradients;
  for (const at::Tensor& gradient : gradients) of_gradients.insert(id_of(storage_of(gradient)));
  Survivors survivors;
  std::unordered_map<StorageId, const WeakView*> done;
  const std::vector<const Entry*> all = in_order_of_time(entries, logged);
  for (const Entry* entry : all | std::views::reverse) {
    if (entry->purpose == Purpose::Gated) continue;
    for (const Use& use : entry->uses | std::views::reverse) {
      const bool is_scanned = use.ticket != 0 || use.kinds;
      if ((!use.is_result && !is_scanned) || !is_alive(use.view.storage())) continue;
      if (use.is_result && entry->op->has(kLeavesGaps))
        note_unscanned(use.view.storage(), *entry->op, entry->context);
      if (!use.is_floating()) continue;
      const WeakView*& latest = done[use.view.storage().id()];
      if (latest != nullptr && latest->contains(use.view)) continue;
      latest = &use.view;
      if (is_scanned) continue;
      const bool is_gradient = of_gradients.contains(use.view.storage().id());
      if (!is_gradient && !is_worth_scanning(*entry, use)) {
        note_unscanned(use.view.storage(), *entry->op, entry->context);
      } else if (at::Tensor tensor = use.view.lock(); tensor.defined()) {
        (is_gradient ? survivors.gradients : survivors.others).push_back(std::move(tensor));
      }
    }
  }
  return survivors;
}

}  // namespace torchblame::detail
