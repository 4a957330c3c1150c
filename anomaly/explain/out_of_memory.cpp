#include "anomaly/explain/out_of_memory.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <ranges>
#include <set>
#include <utility>

#include "anomaly/explain/locate.h"
#include "anomaly/explain/make_report.h"
#include "anomaly/graph/graph.h"
#include "anomaly/graph/trail.h"
#include "anomaly/observer/op_failure.h"
#include "anomaly/record/node_trace.h"
#include "exceptions/report/text.h"

namespace torchblame::detail {
namespace {

// Names and lines are slow to look up, so only this many accounts get them.
constexpr std::size_t kMaxNamedAccounts = 64;
constexpr std::size_t kMaxRows = 7;
constexpr std::int64_t kSmallestRowShare = 1000;
constexpr std::size_t kMaxSampledTensors = 4096;
constexpr std::size_t kMaxOriginLines = 8;

// Each layer may have a container of its own, and their names then differ only in a number.
std::string without_numbers(std::string name) {
  std::erase_if(name, [](unsigned char letter) { return std::isdigit(letter) != 0; });
  return name;
}

void merge_into(Account& account, Account& merged) {
  Holder& row = account.holder;
  const Holder& other = merged.holder;
  row.bytes += other.bytes;
  row.tensors += other.tensors;
  row.arrays += other.arrays;
  row.graph_bytes += other.graph_bytes;
  row.shown_bytes += other.shown_bytes;
  row.weight_uses = std::max(row.weight_uses, other.weight_uses);
  account.modules.merge(merged.modules);
  row.alike = row.kind == HolderKind::Activations ? std::ssize(account.modules) - 1 : row.alike + 1;
}

std::vector<Account> rows_of(std::span<const Account> accounts, HoldingNames& names) {
  std::vector<Account> rows;
  std::map<std::pair<HolderKind, std::string>, std::size_t> positions;
  for (Account account : accounts.first(std::min(accounts.size(), kMaxNamedAccounts))) {
    Holder& holder = account.holder;
    if (holder.bytes < accounts[0].holder.bytes / kSmallestRowShare && !holder.is_model()) continue;
    std::string key;
    if (holder.kind == HolderKind::Activations || holder.kind == HolderKind::Freed) {
      const Place place = place_of(account.saver.resolve(Naming::LinesOnly));
      holder.file = place.file.value_or("");
      holder.line = place.line.value_or(0);
      key = holder.file + ":" + std::to_string(holder.line);
    } else if (!holder.is_model()) {
      holder.name = names.name_of(account.holding);
      key = contains_any(holder.name, {".", "["}) ? without_numbers(holder.name) : holder.name;
    }
    const auto [position, is_new] = positions.try_emplace({holder.kind, key}, rows.size());
    if (is_new) {
      rows.push_back(std::move(account));
    } else {
      merge_into(rows[position->second], account);
    }
  }
  std::ranges::stable_sort(rows, std::greater<>(),
                           [](const Account& each) { return each.holder.bytes; });
  return rows;
}

// The largest come first. Only the latest tensors are asked, as the makers of old ones are
// forgotten.
std::vector<MadeAt> origins_in(const Holding& holding, std::int64_t graph_share) {
  Graph graph;
  std::map<std::uint64_t, std::pair<Trace, std::int64_t>> by_line;
  for (const at::Tensor& tensor :
       holding.tensors | std::views::reverse | std::views::take(kMaxSampledTensors)) {
    Trace trace = trace_of_node_behind(tensor);
    const bool has_graph = static_cast<bool>(trace);
    if (const Value* made = has_graph ? nullptr : shaper_of(graph.read_of(seen_now(tensor))))
      trace = made->trace;
    const c10::StorageImpl* storage = storage_of(tensor);
    if (!trace || storage == nullptr) continue;
    auto& [known, bytes] = by_line[trace.hash_of_lines()];
    if (!known) known = trace;
    // What a graph holds is not known for each tensor. It does hold more until backward has run.
    const NodeTrace* node = node_behind(tensor);
    const bool holds_graph = node != nullptr && !node->is_freed();
    bytes += static_cast<std::int64_t>(storage->nbytes()) + (holds_graph ? graph_share : 0);
  }
  std::vector<std::pair<Trace, std::int64_t>> lines;
  for (auto& [line, found] : by_line) lines.push_back(std::move(found));
  std::ranges::sort(lines, std::greater<>(), [](const auto& each) { return each.second; });
  std::vector<MadeAt> origins;
  for (const auto& [trace, bytes] : lines | std::views::take(kMaxOriginLines))
    origins.push_back({trace.resolve(), bytes});
  return origins;
}

// The op that has raised this very error, or null.
const OpFailure* failed_op_of(const OutOfMemory& error) {
  const auto& last = last_op_failure();
  if (!error.shortage.has_failed || !last || last->resident == 0 ||
      !contains(error.message, last->message))
    return nullptr;
  const Place there = place_of(last->trace.resolve(Naming::LinesOnly));
  const Place here = place_of(error.stack);
  return there.file == here.file && there.line == here.line ? &*last : nullptr;
}

Account freed_since(const OpFailure& failure, c10::Device device) {
  Account account{.holder = {HolderKind::Freed}};
  std::map<std::uint64_t, std::int64_t> by_line;
  std::set<StorageId> seen;
  std::int64_t most = 0;
  for (const LargeResult& result : failure.large_results) {
    if (result.device.type() != device.type() || (device.has_index() && result.device != device) ||
        is_alive(result.storage) || !seen.insert(result.storage.id()).second)
      continue;
    ++account.holder.tensors;
    account.holder.bytes += result.bytes;
    if (result.has_graph) account.holder.graph_bytes += result.bytes;
    const std::int64_t of_line = by_line[result.trace.hash_of_lines()] += result.bytes;
    if (of_line > std::exchange(most, std::max(most, of_line))) account.saver = result.trace;
  }
  return account;
}

void blame_request(Diagnosis& diagnosis, const OutOfMemory& error) {
  const std::optional<NodeFailure> node = error.in_backward ? take_node_failure() : std::nullopt;
  if (node) {
    diagnosis.blame_backward(error.stack, forward_stack(node->lineage, false));
    diagnosis.evidence.memory.value().shortage.in_backward = true;
  } else {
    blame_running_line(diagnosis, error.stack);
  }
}

void move_blame(Diagnosis& diagnosis, Frames stack, MemoryLine line) {
  if (!has_blamable_frame(stack)) return;
  const Place request = diagnosis.blame;
  diagnosis.related.clear();
  diagnosis.blame_stack(stack);
  diagnosis.phase = Phase::Forward;
  diagnosis.evidence.memory.value().line = line;
  diagnosis.relate(Relation::Request, request);
}

void blame_culprit(Diagnosis& diagnosis, const Account& culprit, std::span<const Holding> holdings,
                   HoldingNames& names, Frames failing) {
  const Holder& holder = culprit.holder;
  if (holder.kind == HolderKind::Activations)
    return move_blame(diagnosis, culprit.saver.resolve(), MemoryLine::Saver);
  if (holder.kind == HolderKind::Freed) {
    const std::size_t frames = names.frames_to_comprehension();
    return frames > 0 ? move_blame(diagnosis, failing.first(frames), MemoryLine::Gatherer)
                      : move_blame(diagnosis, culprit.saver.resolve(), MemoryLine::Maker);
  }
  const std::vector<MadeAt> origins = origins_in(
      holdings[culprit.holding], holder.graph_bytes / std::max<std::int64_t>(holder.tensors, 1));
  const std::size_t frames =
      holder.kind == HolderKind::Chain ? 0 : names.frames_to_assignment(culprit.holding);
  if (frames > 0) return move_blame(diagnosis, failing.first(frames), MemoryLine::Replacer);
  const auto store = holder.kind == HolderKind::Tensor && !origins.empty()
                         ? std::nullopt
                         : names.store_into(culprit.holding, origins);
  if (!store) {
    if (!origins.empty()) move_blame(diagnosis, origins[0].stack, MemoryLine::Maker);
    return;
  }
  const bool is_filled = holder.kind == HolderKind::Container;
  move_blame(
      diagnosis, store->line,
      store->is_cache ? MemoryLine::Cache : (is_filled ? MemoryLine::Filler : MemoryLine::Maker));
  const Place made = origins.empty() ? Place() : place_of(origins[0].stack);
  if (is_filled && (made.file != diagnosis.blame.file || made.line != diagnosis.blame.line))
    diagnosis.relate(Relation::HeldTensors, made);
}

}  // namespace

void explain_out_of_memory(Diagnosis& diagnosis, const OutOfMemory& error,
                           std::span<const StateTensor> model, std::span<const Holding> holdings,
                           HoldingNames& names, TimeLimit& limit) {
  MemoryFacts& facts = diagnosis.evidence.memory.emplace(MemoryFacts{error.shortage});
  if (error.shortage.has_failed) {
    diagnosis.evidence.error = ErrorFacts{.type = error.type};
    blame_request(diagnosis, error);
  }

  Accounts accounts = draw_up_accounts(facts.shortage.device, model, holdings, limit);
  if (const OpFailure* failure = failed_op_of(error)) {
    if (facts.shortage.resident) facts.shortage.resident = failure->resident;
    accounts.insert(freed_since(*failure, facts.shortage.device));
  }
  if (limit.has_run_out()) facts.cut_off_after = limit.seconds;
  facts.has_run_out_itself = accounts.has_run_out_itself || error.is_search_short;
  for (const Account& account : accounts.largest_first) {
    facts.found += account.holder.bytes;
    if (account.holder.is_model()) facts.model += account.holder.bytes;
    if (account.holder.kind == HolderKind::Activations) facts.activations += account.holder.bytes;
  }
  std::vector<Account> rows = rows_of(accounts.largest_first, names);
  for (const Account& row : rows) {
    Holder& holder = facts.holders.emplace_back(row.holder);
    if (const auto known = error.earlier_holders.find(holder.name);
        known != error.earlier_holders.end())
      holder.earlier_bytes = known->second;
  }
  find_memory_cause(facts);
  if (facts.culprit) blame_culprit(diagnosis, rows[*facts.culprit], holdings, names, error.stack);

  facts.holders.resize(std::min(rows.size(), std::max(kMaxRows, facts.culprit.value_or(0) + 1)));
  for (std::size_t i = 0; i < facts.holders.size(); ++i) {
    if (rows[i].holder.kind == HolderKind::Activations && rows[i].saver)
      facts.holders[i].name = place_of(rows[i].saver.resolve()).module.value_or("");
  }
}

}  // namespace torchblame::detail
