#include "anomaly/nonfinite/marks.h"

#include <algorithm>
#include <atomic>
#include <span>
#include <unordered_set>
#include <utility>

#include "anomaly/base/addresses.h"
#include "anomaly/base/progress.h"
#include "anomaly/base/record_memory.h"
#include "anomaly/base/shared_state.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxMarksPerStorage = 24;
constexpr std::size_t kSpareStorages = 16;
constexpr std::size_t kCheapToPrune = 256;
constexpr std::int64_t kCheapToRecheck = 16384;  // The limit counts bytes.

constexpr std::int64_t kCollectiveLifetime = 2;  // The lifetime counts backward calls.

struct Mark {
  std::int64_t begin;
  std::int64_t end;
  std::int64_t count;
  NonFinite kind;
  bool suspect;
  OriginPtr origin;
  std::shared_ptr<const Write> write;
  std::uint64_t line = 0;
  bool is_doubtful = false;

  bool overlaps(const Region& region) const { return begin < region.end && region.begin < end; }
  bool is_replaced_by(const Region& region) const {
    return region.dense ? region.begin <= begin && end <= region.end
                        : region.begin == begin && end == region.end && count == region.count;
  }
};

struct MarkedStorage {
  WeakStorage storage;
  RecordVector<Mark> marks;
  Origins from_collective;
  std::int64_t collective_began = 0;  // The process had begun this many backward calls by then.

  void add(Mark mark) {
    if (marks.size() == kMaxMarksPerStorage) {
      // The least likely culprit goes. Its values then count as having come from outside.
      marks.erase(std::ranges::max_element(
          marks, [](const Mark& a, const Mark& b) { return is_likelier(*a.origin, *b.origin); }));
    }
    marks.push_back(std::move(mark));
  }
};

AddressFilter filter;
std::atomic<bool> any_doubtful{false};

struct Marks {
  using Records = RecordMap<StorageId, MarkedStorage>;
  Records records;
  std::unordered_set<StorageId> with_suspects;
  std::size_t limit = kSpareStorages;
  bool is_pinned = false;

  MarkedStorage* find(const Region& region) {
    const auto found = records.find(region.id());
    return found == records.end() ? nullptr : &found->second;
  }

  std::span<Mark> marks_of(const Region& region) {
    MarkedStorage* record = find(region);
    return record == nullptr ? std::span<Mark>() : record->marks;
  }

  MarkedStorage& obtain(const Region& region) {
    if (MarkedStorage* record = find(region)) return *record;
    if (records.size() >= limit) prune();
    filter.add(region.storage);
    WeakStorage storage = region.weak_storage();
    MarkedStorage& record = records[storage.id()];
    record.storage = std::move(storage);
    return record;
  }

  Records::iterator erase(Records::iterator entry) {
    with_suspects.erase(entry->first);
    filter.remove(entry->second.storage.last_address());
    return records.erase(entry);
  }

  void prune() {
    if (is_pinned) return;
    for (auto entry = records.begin(); entry != records.end();) {
      entry = is_alive(entry->second.storage) ? std::next(entry) : erase(entry);
    }
    limit = (2 * records.size()) + kSpareStorages;
    if (records.empty()) any_doubtful = false;
  }
};

// The filter also has the addresses of dead storages, which are the likeliest to be used again.
[[gnu::noinline]] bool has_record_at(const void* storage) {
  const Locked<Marks> all;
  return all->records.contains(id_of(storage));
}

}  // namespace

bool may_be_marked(const void* storage) {
  return filter.may_contain(storage) && has_record_at(storage);
}

Origins marks_in(const Region& region) {
  Origins origins;
  if (!filter.may_contain(region.storage)) return origins;
  const Locked<Marks> all;
  if (const MarkedStorage* record = all->find(region)) {
    for (const Mark& mark : record->marks) {
      if (mark.overlaps(region)) origins.offer(mark.kind, mark.origin);
    }
  }
  return origins;
}

void replace_marks(const Region& region, const Origins& origins, const NewSuspects& suspects) {
  Kinds missing = origins.kinds();
  if (missing == 0 && !filter.may_contain(region.storage)) return;
  const Locked<Marks> all;
  if (missing == 0 && all->find(region) == nullptr) return;
  MarkedStorage& record = all->obtain(region);
  std::erase_if(record.marks, [&](const Mark& mark) {
    // A value that stays where it was keeps its mark, and so does not look newly written.
    if (mark.origin == origins[mark.kind] && mark.overlaps(region)) {
      if (mark.begin <= region.begin && region.end <= mark.end) missing &= ~mark.kind;
      return false;
    }
    return mark.is_replaced_by(region);
  });
  for (const NonFinite kind : kEachKind) {
    if ((missing & kind) == 0) continue;
    record.add({region.begin, region.end, region.count, kind, (suspects.kinds & kind) != 0,
                origins[kind], suspects.write, suspects.line});
  }
  if ((suspects.kinds & missing) != 0) all->with_suspects.insert(record.storage.id());
  if (record.marks.empty() && record.from_collective.kinds() == 0) {
    all->erase(all->records.find(record.storage.id()));
  }
}

void add_mark(const Region& region, NonFinite kind, const OriginPtr& origin) {
  const Locked<Marks> all;
  MarkedStorage& record = all->obtain(region);
  std::erase_if(record.marks,
                [&](const Mark& mark) { return mark.kind == kind && mark.is_replaced_by(region); });
  record.add({region.begin, region.end, region.count, kind, false, origin, nullptr});
}

void doubt_marks(const Region& region) {
  const Locked<Marks> all;
  for (Mark& mark : all->marks_of(region)) {
    if (mark.overlaps(region)) any_doubtful = mark.is_doubtful = true;
  }
}

void recheck_short_marks(const Region& written, std::span<const std::byte> storage,
                         const Encoding& encoding) {
  const Locked<Marks> all;
  MarkedStorage* record = all->find(written);
  if (record == nullptr) return;
  std::erase_if(record->marks, [&](const Mark& mark) {
    const std::int64_t length = mark.end - mark.begin;
    if (!mark.overlaps(written) || length > kCheapToRecheck || mark.end > std::ssize(storage))
      return false;
    return (scan_dense(storage.data() + mark.begin, length / encoding.width, encoding).kinds &
            mark.kind) == 0;
  });
}

bool has_doubtful_marks(const Region& region) {
  const Locked<Marks> all;
  return std::ranges::any_of(all->marks_of(region), [&](const Mark& mark) {
    return mark.is_doubtful && mark.overlaps(region);
  });
}

bool is_any_mark_doubtful() {
  return any_doubtful.load(std::memory_order_relaxed);
}

void confirm_marks(const Region& region, Kinds held) {
  const Locked<Marks> all;
  MarkedStorage* record = all->find(region);
  if (record == nullptr) return;
  std::erase_if(record->marks, [&](const Mark& mark) {
    return mark.is_replaced_by(region) && (mark.kind & held) == 0;
  });
  for (Mark& mark : record->marks) mark.is_doubtful &= !mark.is_replaced_by(region);
}

void expect_collective(const Region& region, const Origins& origins) {
  const Locked<Marks> all;
  MarkedStorage& record = all->obtain(region);
  record.from_collective = origins;
  record.collective_began = total_progress().backward_calls;
}

void forget_collective(const Region& region) {
  const Locked<Marks> all;
  if (MarkedStorage* record = all->find(region)) record->from_collective = {};
}

Origins expected_from_collective(const Region& region) {
  if (!filter.may_contain(region.storage)) return {};
  const Locked<Marks> all;
  const MarkedStorage* record = all->find(region);
  const bool is_recent =
      record != nullptr &&
      total_progress().backward_calls - record->collective_began <= kCollectiveLifetime;
  return is_recent ? record->from_collective : Origins();
}

std::vector<std::uint64_t> lines_of_suspects() {
  std::vector<std::uint64_t> lines;
  const Locked<Marks> all;
  for (const StorageId storage : all->with_suspects) {
    const MarkedStorage& record = all->records.at(storage);
    if (!is_alive(record.storage)) continue;
    for (const Mark& mark : record.marks) {
      if (mark.suspect) lines.push_back(mark.line);
    }
  }
  return lines;
}

std::vector<Suspect> take_suspects() {
  std::vector<Suspect> suspects;
  const Locked<Marks> all;
  if (all->with_suspects.empty()) return suspects;
  for (const StorageId storage : std::exchange(all->with_suspects, {})) {
    MarkedStorage& record = all->records.at(storage);
    if (!is_alive(record.storage)) continue;
    for (Mark& mark : record.marks) {
      if (std::exchange(mark.suspect, false)) {
        suspects.push_back(
            {record.storage, mark.kind, mark.origin, std::move(mark.write), mark.line});
      }
    }
  }
  return suspects;
}

std::optional<Suspect> suspect_nan_in(const void* storage) {
  const StorageId id = id_of(storage);
  const Locked<Marks> all;
  if (!all->with_suspects.contains(id)) return std::nullopt;
  const MarkedStorage& record = all->records.at(id);
  for (const Mark& mark : record.marks) {
    if (mark.suspect && mark.kind == kNaN)
      return Suspect{record.storage, mark.kind, mark.origin, mark.write, mark.line};
  }
  return std::nullopt;
}

std::vector<LivingValue> living_values() {
  std::vector<LivingValue> values;
  const Locked<Marks> all;
  for (const auto& [storage, record] : all->records) {
    if (!is_alive(record.storage)) continue;
    for (const Mark& mark : record.marks) {
      if (!mark.is_doubtful) values.push_back({record.storage, mark.kind, mark.origin});
    }
  }
  return values;
}

std::vector<OriginPtr> living_nans() {
  std::vector<OriginPtr> origins;
  std::unordered_set<const Origin*> seen;
  for (const LivingValue& value : living_values()) {
    const Origin& blamed = value.origin->blamed();
    if (value.kind == kNaN && blamed.how == HowBorn::Computed && is_of_this_run(blamed) &&
        seen.insert(&blamed).second) {
      origins.push_back(value.origin);
    }
  }
  std::ranges::sort(origins, [](const auto& a, const auto& b) { return is_likelier(*a, *b); });
  return origins;
}

void pin_marks(bool on) {
  const Locked<Marks> all;
  all->is_pinned = on;
  if (all->records.size() >= all->limit) all->prune();
}

void prune_marks() {
  const Locked<Marks> all;
  if (all->records.size() <= kCheapToPrune) all->prune();
}

}  // namespace torchblame::detail
