#include "anomaly/makers/archive.h"

#include <algorithm>
#include <iterator>

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxMakings = 32768;
// The samples of a dataset must leave room for the model that is built after them.
constexpr std::size_t kMaxStoragesOfLine = 512;
constexpr std::size_t kMaxViews = 8;
constexpr std::size_t kSpareEntries = 32;
// A recent making may still have read a storage that is dead.
constexpr std::uint64_t kGrace = 1024;

}  // namespace

bool Archive::admits(const Making& making, std::uint64_t now) {
  if (find(making.result.storage, Making::kStillHeld) != nullptr) return size_ < kMaxMakings;
  if (++newcomers_ > (entries_.size() / 2) + kSpareEntries) prune(now);
  const auto line = storages_by_line_.find(making.trace.hash());
  return size_ < kMaxMakings &&
         (line == storages_by_line_.end() || line->second < kMaxStoragesOfLine);
}

void Archive::add(const WeakStorage& storage, RecordVector<Making> lineage) {
  Entry& entry = entry_for(storage, lineage.front());
  auto& kept = entry.first.empty() ? entry.first : entry.last_write;
  size_ = size_ + lineage.size() - kept.size();
  kept = std::move(lineage);
}

void Archive::add_view(const WeakStorage& storage, const Making& view) {
  auto& views = entry_for(storage, view).views;
  const auto replace = [&](Making& old) { old = view; };
  // Most views are made anew in each step.
  const auto twin = std::ranges::find_if(views, [&](const Making& each) {
    return each.trace == view.trace && each.result.form == view.result.form;
  });
  if (twin != views.end()) return replace(*twin);
  if (views.size() == kMaxViews)
    return replace(*std::ranges::max_element(views, {}, &Making::number));
  views.push_back(view);
  ++size_;
}

const Archive::Entry* Archive::find(const void* address, std::uint64_t reader) const {
  for (auto [each, end] = entries_.equal_range(address); each != end; ++each) {
    if (each->second.since < reader && reader <= each->second.held_until()) return &each->second;
  }
  return nullptr;
}

bool Archive::knows(const Sight& read) const {
  return find(read.tensor.storage, read.before) != nullptr;
}

void Archive::extend(RecordVector<Making>& lineage, const Sight& read) const {
  const Entry* entry = find(read.tensor.storage, read.before);
  if (entry == nullptr) return;
  for (const auto* part : {&entry->first, &entry->views, &entry->last_write}) {
    for (const Making& making : *part) {
      if (lineage.size() == kMaxLineage) return;
      if (making.number >= read.before ||
          std::ranges::count(lineage, making.number, &Making::number) > 0)
        continue;
      Making& copy = lineage.emplace_back(making);
      copy.held_until = std::min(copy.held_until, read.before);
    }
  }
}

void Archive::copy_into(std::vector<Making>& makings) const {
  for (const auto& [address, entry] : entries_) {
    for (const auto* part : {&entry.first, &entry.views, &entry.last_write}) {
      for (const Making& making : *part)
        makings.emplace_back(making).held_until = std::min(making.held_until, entry.held_until());
    }
  }
}

Archive::Entry& Archive::entry_for(const WeakStorage& storage, const Making& making) {
  for (auto [each, end] = entries_.equal_range(storage.last_address()); each != end; ++each) {
    if (each->second.storage.id() == storage.id()) return each->second;
  }
  ++storages_by_line_[making.trace.hash()];
  return entries_
      .emplace(storage.last_address(), Entry{storage, making.number, making.trace.hash()})
      ->second;
}

void Archive::prune(std::uint64_t now) {
  newcomers_ = 0;
  release_dead_storages(SIZE_MAX);
  for (auto each = entries_.begin(); each != entries_.end();) {
    const Entry& entry = each->second;
    if (entry.held_until() >= now || now - entry.held_until() < kGrace) {
      ++each;
      continue;
    }
    size_ -= entry.size();
    if (--storages_by_line_[entry.line] == 0) storages_by_line_.erase(entry.line);
    each = entries_.erase(each);
  }
}

}  // namespace torchblame::detail
