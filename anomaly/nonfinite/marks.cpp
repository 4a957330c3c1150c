#include "anomaly/nonfinite/marks.h"

#include <algorithm>
#include <atomic>
#include <span>
#include <utility>

#include "anomaly/base/progress.h"
#include "anomaly/base/record_memory.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/tensors/storage_map.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxMarksPerStorage = 24;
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
  StorageMap<MarkedStorage> records{filter};
  StorageMap<bool> with_suspects;

  MarkedStorage* find(const Region& region) { return records.find(region.id()); }

  std::span<Mark> marks_of(const Region& region) {
    MarkedStorage* record = find(region);
    return record == nullptr ? std::span<Mark>() : record->marks;
  }

  MarkedStorage& obtain(const Region& region) {
    if (MarkedStorage* record = find(region)) return *record;
    MarkedStorage& record = records.obtain(region.weak_storage());
    if (records.size() == 1) any_doubtful = false;
    return record;
  }

  template <class Visit>
  void each_suspect(Visit visit) {
    with_suspects.each([&](const WeakStorage& storage, bool) {
      MarkedStorage* record = is_alive(storage) ? records.find(storage.id()) : nullptr;
      for (Mark& mark : record == nullptr ? std::span<Mark>() : record->marks) {
        if (mark.suspect) visit(storage, mark);
      }
    });
  }
};

// The filter also has the addresses of dead storages, which are the likeliest to be used again.
[[gnu::noinline]] bool has_record_at(const void* storage) {
  const Locked<Marks> all;
  return all->records.find(id_of(storage)) != nullptr;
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
  if ((suspects.kinds & missing) != 0) all->with_suspects.obtain(region.weak_storage());
  if (record.marks.empty() && record.from_collective.kinds() == 0) all->records.erase(region.id());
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
  Locked<Marks>()->each_suspect(
      [&](const WeakStorage&, Mark& mark) { lines.push_back(mark.line); });
  return lines;
}

std::vector<Suspect> take_suspects() {
  std::vector<Suspect> suspects;
  const Locked<Marks> all;
  if (all->with_suspects.size() == 0) return suspects;
  all->each_suspect([&](const WeakStorage& storage, Mark& mark) {
    mark.suspect = false;
    suspects.push_back({storage, mark.kind, mark.origin, std::move(mark.write), mark.line});
  });
  all->with_suspects = {};
  return suspects;
}

std::optional<Suspect> suspect_nan_in(const void* storage) {
  const StorageId id = id_of(storage);
  const Locked<Marks> all;
  MarkedStorage* record = all->records.find(id);
  for (const Mark& mark : record == nullptr ? std::span<Mark>() : record->marks) {
    if (mark.suspect && mark.kind == kNaN)
      return Suspect{WeakStorage(id), mark.kind, mark.origin, mark.write, mark.line};
  }
  return std::nullopt;
}

std::vector<LivingValue> marked_values() {
  std::vector<LivingValue> values;
  Locked<Marks>()->records.each([&](const WeakStorage& storage, const MarkedStorage& record) {
    if (!is_alive(storage)) return;
    for (const Mark& mark : record.marks) {
      if (!mark.is_doubtful) values.push_back({storage, mark.kind, mark.origin});
    }
  });
  return values;
}

void pin_marks(bool on) {
  const Locked<Marks> all;
  all->records.keeps_dead = on;
  all->records.count_newcomer();
}

void prune_marks() {
  const Locked<Marks> all;
  if (all->records.size() <= kCheapToPrune) all->records.prune();
  if (all->records.size() == 0) any_doubtful = false;
}

}  // namespace torchblame::detail
