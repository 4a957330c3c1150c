#include "anomaly/nonfinite/deferred/flow.h"

#include <algorithm>
#include <ranges>
#include <set>

namespace torchblame::detail {
namespace {

// A storage with more uses than this between a write and a read is taken for unknown.
constexpr std::size_t kMaxSearch = 4096;

bool writes_over(Spot write, Spot other) {
  return write.use->is_result && write.use->view.region().overlaps(other.use->view.region());
}

// Code often fills a new tensor in strided parts, none of which covers a read of it.
bool tile_storage(std::span<const Spot> writes) {
  std::set<std::int64_t> starts;
  std::size_t bytes = 0;
  for (const Spot& write : writes) {
    const WeakView& view = write.use->view;
    if (write.use->access == Access::Overwrite && starts.insert(view.region().begin).second)
      bytes += static_cast<std::size_t>(view.numel()) * c10::elementSize(view.type());
  }
  return !writes.empty() && bytes == writes.front().use->view.storage_bytes();
}

bool learn(Use& use, const Use& other) {
  const bool is_refilled = use.digest != 0 && other.digest != 0 && use.digest != other.digest;
  if (!other.kinds || is_refilled ||
      !(other.is_bad() ? other.view.has_values_of(use.view) : other.view.contains(use.view)))
    return false;
  use.kinds = other.kinds;
  use.basis = other.basis == Basis::Recomputed ? Basis::Recomputed : Basis::Inferred;
  return true;
}

}  // namespace

Flow::Flow(const Entries& entries) : entries_(entries) {
  for (std::size_t index = 0; index < entries.size(); ++index) {
    for (Use& use : entries[index]->uses) {
      if (use.ticket != 0) waited_for_[entries[index]->stream] = index;
      if (!use.view.storage() || (!use.is_result && use.access == Access::Overwrite)) continue;
      std::vector<Spot>& spots = by_storage_[use.view.storage().id()];
      // The ops inside a custom op have entries of their own, whose lines are closer.
      const bool is_made_inside = entries[index]->op->custom && use.is_result &&
                                  use.access == Access::Read &&
                                  std::ranges::any_of(spots, [&](Spot each) {
                                    return each.use->is_result && each.use->view.contains(use.view);
                                  });
      if (is_made_inside || ends_collective(index, use, spots)) use.is_result = false;
      spots.push_back({index, &use});
    }
  }
}

// A backend may fill a buffer of its own, and copy that to the target as the program waits.
bool Flow::ends_collective(std::size_t index, const Use& use, std::span<const Spot> earlier) const {
  Entry& copy = entry(index);
  if (!use.is_result || !copy.op->is(Family::Copy) || earlier.empty() ||
      !earlier.back().use->is_result || !entry(earlier.back().entry).op->is(Special::Collective))
    return false;
  const auto source = by_storage_.find(copy.operands().back().view.storage().id());
  return source != by_storage_.end() && source->second.size() == 1;
}

std::pair<std::span<const Spot>, std::span<const Spot>> Flow::around(Spot spot) const {
  const auto found = by_storage_.find(spot.use->view.storage().id());
  if (found == by_storage_.end()) return {};
  const std::span<const Spot> spots = found->second;
  const auto [first, last] =
      std::ranges::equal_range(spots, std::pair(spot.entry, spot.use), {},
                               [](Spot each) { return std::pair(each.entry, each.use); });
  return {{spots.begin(), first}, {last, spots.end()}};
}

Sources Flow::sources_of(Spot read) const {
  Sources sources;
  const auto before = around(read).first;
  for (const Spot& spot : before | std::views::reverse | std::views::take(kMaxSearch)) {
    if (!writes_over(spot, read)) continue;
    sources.writes.push_back(spot);
    // An op that has made the storage has made all of it.
    if (spot.use->access == Access::Read || spot.use->view.contains(read.use->view)) return sources;
  }
  sources.reach_back = before.size() > kMaxSearch || !tile_storage(sources.writes);
  return sources;
}

// A program must have waited for a collective or for another stream before it reads their results.
bool Flow::has_landed(Spot spot, std::span<const Spot> later) const {
  const c10::Device device = spot.use->view.device();
  const auto is_behind_us = [&](Spot each) {
    const Entry& own = entry(each.entry);
    if (own.purpose == Purpose::Op && own.op->is(Special::Collective) && each.use->is_result)
      return false;
    const auto waited = waited_for_.find(own.stream);
    return own.is_on_current_stream(device) ||
           (waited != waited_for_.end() && each.entry <= waited->second);
  };
  return is_behind_us(spot) || std::ranges::any_of(later, is_behind_us);
}

bool Flow::is_current(Spot spot) const {
  const auto after = around(spot).second;
  return is_alive(spot.use->view.storage()) && after.size() <= kMaxSearch &&
         std::ranges::none_of(after, [&](Spot each) { return writes_over(each, spot); }) &&
         has_landed(spot, after) && spot.use->is_unchanged();
}

void Flow::infer(Spot spot) const {
  Use& use = *spot.use;
  if (use.kinds || !use.is_floating()) return;
  const auto [before, after] = around(spot);
  if (!use.is_result) {
    for (const Spot& other : before | std::views::reverse | std::views::take(kMaxSearch)) {
      if (learn(use, *other.use)) return;
      if (writes_over(other, spot)) break;
    }
  }
  for (const Spot& other : after | std::views::take(kMaxSearch)) {
    if (writes_over(other, spot) || learn(use, *other.use)) return;
  }
}

}  // namespace torchblame::detail
