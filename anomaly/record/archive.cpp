#include "anomaly/record/archive.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <vector>

#include "anomaly/base/shared_state.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxArchiveBytes = std::size_t{6} << 20;
constexpr std::size_t kMaxLineageBytes = 3584;
// The samples of a dataset must leave room for the model that is built after them.
constexpr std::size_t kMaxStoragesOfLine = 512;
constexpr std::size_t kMaxArchivedOperands = 8;
constexpr std::size_t kMaxArchivedResults = 4;
constexpr std::size_t kMaxViews = 8;

// Basic copies of some records, each with one result. The first is the heir, and the rest are its
// ancestors.
class RecordCopies {
 public:
  RecordCopies() = default;
  RecordCopies(RecordCopies&&) = default;
  RecordCopies& operator=(RecordCopies other) {
    words_.swap(other.words_);
    return *this;
  }
  ~RecordCopies() {
    for (const OpRecord& record : records()) Trace::adopt(record.stack);
  }

  OpRecords records() const { return records_between<OpRecord>(words_.data(), 0, bytes()); }
  std::size_t bytes() const { return words_.size() * sizeof(words_[0]); }
  const OpRecord& heir() const { return records().front(); }

  void add(const OpRecord& op, const TensorRecord& result, std::uint64_t pinned_until) {
    c10::SmallVector<std::uint64_t, 64> copy(sizeof(OpRecord) / sizeof(std::uint64_t));
    const auto append = [&](const TensorRecord& tensor, std::uint32_t pinned_for) {
      TensorRecord basic = tensor;
      basic.flags &= TensorRecord::kIsFull - 1;
      basic.pinned_for = pinned_for;
      const auto words =
          std::bit_cast<std::array<std::uint64_t, sizeof(basic) / sizeof(copy[0])>>(basic);
      copy.append(words.begin(), words.end());
      copy.append(tensor.sizes().begin(), tensor.sizes().end());
    };
    OpRecord header = op;
    header.flags &= ~OpRecord::kIsFull;
    header.argument_count = 0;
    std::size_t count = 0;
    for (const TensorRecord& operand : op.operands()) {
      if (!op.feeds(operand, result)) continue;
      if (++count > kMaxArchivedOperands) break;
      append(operand, 0);
    }
    if (count > kMaxArchivedOperands) header.flags |= OpRecord::kHasMoreOperands;
    header.results_at = copy.size_in_bytes();
    append(result,
           pinned_until == kForEver ? TensorRecord::kStillPinned : op.ticks_until(pinned_until));
    header.ends_at = copy.size_in_bytes();
    std::memcpy(copy.data(), &header, sizeof(header));
    words_.insert(words_.end(), copy.begin(), copy.end());
    op.trace().release();
  }

  void reserve(std::size_t wanted) { words_.reserve(wanted / sizeof(words_[0])); }
  void shrink() { words_.shrink_to_fit(); }

 private:
  RecordVector<std::uint64_t> words_;
};

struct Archived {
  std::uint64_t pinned_until() const {
    return storage.is_known_dead() ? storage.id()->pinned_until : kForEver;
  }

  template <class Visit>
  void each_record(Visit visit) const {
    for (const auto lineages :
         {std::span(&first, 1), std::span(views), std::span(&last_write, 1)}) {
      for (const RecordCopies& lineage : lineages) {
        for (const OpRecord& record : lineage.records())
          visit(record, std::min(record.pinned_until(record.results().front()), pinned_until()));
      }
    }
  }

  WeakStorage storage;
  std::uint64_t since = 0;
  std::uint64_t line = 0;
  RecordCopies first;
  RecordCopies last_write;
  RecordVector<RecordCopies> views;
};

// A graph keeps its tensors alive for long, and no later op reads them. The views of a weight are
// made anew in each step, and a backward pass or a batch norm's statistics leave no trail.
bool is_worth_archiving(const OpRecord& op, const TensorRecord& result) {
  if (!op.has(OpRecord::kIsForward) || !op.is_result(result) || op.op->is(Special::Backward) ||
      (op.op->is(Special::BatchNorm) && result.access != Access::Read))
    return false;
  const bool may_keep_graph = result.act == Act::Views ? !op.op->is(Special::Detach)
                                                       : op.has(OpRecord::kHasGradMode) &&
                                                             encoding_of(result.type) != nullptr;
  return !may_keep_graph || std::ranges::none_of(op.operands(), [](const TensorRecord& each) {
    return each.has(TensorRecord::kRequiresGrad);
  });
}

class Archive {
 public:
  void add(const OpRecord& op, const TensorRecord& result,
           std::span<const OpRecord* const> recent) {
    Archived* entry = entry_for(op, result, recent.front()->tick);
    if (entry == nullptr) return;
    RecordCopies lineage;
    if (result.act == Act::Views) {
      lineage.add(op, result, kForEver);
    } else {
      lineage = lineage_of(op, result, recent);
    }
    RecordCopies& place = result.act == Act::Views
                              ? place_for_view(*entry, op, result)
                              : (entry->first.bytes() == 0 ? entry->first : entry->last_write);
    bytes_ = bytes_ + lineage.bytes() - place.bytes();
    place = std::move(lineage);
  }

  template <class Visit>
  void each_record(Visit visit) const {
    for (const auto& [address, entry] : entries_) entry.each_record(visit);
  }

  std::vector<const OpRecord*> scratch;

 private:
  struct Read {
    const void* storage;
    std::uint64_t tick;
  };

  Archived* find(Read read) {
    for (auto [each, end] = entries_.equal_range(read.storage); each != end; ++each) {
      if (each->second.since <= read.tick && read.tick <= each->second.pinned_until())
        return &each->second;
    }
    return nullptr;
  }

  // The result is null if there is no room. No op before `horizon` is in the log any more.
  Archived* entry_for(const OpRecord& op, const TensorRecord& result, std::uint64_t horizon) {
    constexpr std::size_t kSpareEntries = 32;
    if (Archived* known = find({result.storage, kForEver}))
      return bytes_ < kMaxArchiveBytes ? known : nullptr;
    if (++newcomers_ > (entries_.size() / 2) + kSpareEntries) prune(horizon);
    const std::uint64_t line = op.trace().hash();
    const auto of_line = storages_by_line_.find(line);
    if (bytes_ >= kMaxArchiveBytes ||
        (of_line != storages_by_line_.end() && of_line->second == kMaxStoragesOfLine))
      return nullptr;
    ++storages_by_line_[line];
    bytes_ += sizeof(Archived);
    return &entries_
                .emplace(result.storage,
                         Archived{refer_to(result.storage, &kStorageTraits), op.tick, line})
                ->second;
  }

  // Most views are made anew in each step, and then take the place of their twins.
  static RecordCopies& place_for_view(Archived& entry, const OpRecord& op,
                                      const TensorRecord& view) {
    const auto twin = std::ranges::find_if(entry.views, [&](const RecordCopies& each) {
      return each.heir().stack == op.stack && each.heir().results().front().sizes() == view.sizes();
    });
    if (twin != entry.views.end()) return *twin;
    if (entry.views.size() < kMaxViews) return entry.views.emplace_back();
    return *std::ranges::max_element(entry.views, {},
                                     [](const RecordCopies& each) { return each.heir().tick; });
  }

  RecordCopies lineage_of(const OpRecord& heir, const TensorRecord& kept,
                          std::span<const OpRecord* const> recent) {
    RecordCopies lineage;
    lineage.reserve(kMaxLineageBytes + 512);
    c10::SmallVector<Read, 16> wanted;
    c10::SmallVector<Read, 16> archived;
    const auto keep = [&](const OpRecord& op, const TensorRecord& result, std::uint64_t until) {
      lineage.add(op, result, until);
      for (const TensorRecord& operand : op.operands()) {
        // The entry has the earlier records of the heir's own storage.
        if (!op.feeds(operand, result) || operand.storage == kept.storage ||
            operand.storage == result.storage)
          continue;
        auto& list = find({operand.storage, op.tick}) != nullptr ? archived : wanted;
        if (list.size() < list.capacity()) list.push_back({operand.storage, op.tick});
      }
    };
    keep(heir, kept, kForEver);
    auto older = std::ranges::lower_bound(recent, heir.tick, {}, &OpRecord::tick);
    while (older != recent.begin() && !wanted.empty() && lineage.bytes() < kMaxLineageBytes) {
      const OpRecord& op = **--older;
      for (const TensorRecord& result : op.results()) {
        const auto is_read = [&](Read read) {
          return read.storage == result.storage && read.tick <= op.pinned_until(result);
        };
        if (std::ranges::none_of(wanted, is_read)) continue;
        if (result.act == Act::Makes)
          wanted.erase(std::remove_if(wanted.begin(), wanted.end(), is_read), wanted.end());
        // Later writes to an ancestor are not kept, so it answers only for the heir's time.
        keep(op, result, std::min(op.pinned_until(result), heir.tick));
        if (lineage.bytes() >= kMaxLineageBytes) break;
      }
    }
    for (const Read read : archived) {
      find(read)->each_record([&](const OpRecord& op, std::uint64_t until) {
        if (op.tick < read.tick && lineage.bytes() < kMaxLineageBytes &&
            std::ranges::count(lineage.records(), op.tick, &OpRecord::tick) == 0)
          lineage.add(op, op.results().front(), std::min(until, read.tick));
      });
    }
    lineage.shrink();
    return lineage;
  }

  void prune(std::uint64_t horizon) {
    newcomers_ = 0;
    release_dead_storages(SIZE_MAX);
    std::erase_if(entries_, [&](const auto& each) {
      const Archived& entry = each.second;
      if (entry.pinned_until() >= horizon) return false;
      bytes_ -= sizeof(entry);
      entry.each_record([&](const OpRecord& record, std::uint64_t) { bytes_ -= record.length(); });
      if (--storages_by_line_[entry.line] == 0) storages_by_line_.erase(entry.line);
      return true;
    });
  }

  // Dead storages may have had the address of a living one.
  RecordMultimap<const void*, Archived> entries_;
  RecordMap<std::uint64_t, std::size_t> storages_by_line_;
  std::size_t bytes_ = 0;
  std::size_t newcomers_ = 0;
};

}  // namespace

void archive_living(std::span<const Pin> pins, const std::array<OpRecords, 2>& recent) {
  std::optional<Locked<Archive>> archive;
  const OpRecord* latest = nullptr;
  std::size_t results = 0;
  for (const Pin& pin : pins) {
    const auto [storage, op, tensor] = pin;
    if (std::exchange(latest, op) != op) results = 0;
    if (!is_worth_archiving(*op, *tensor) || pin.has_died() || ++results > kMaxArchivedResults)
      continue;
    if (!archive) {
      std::vector<const OpRecord*>& ops = archive.emplace()->scratch;
      ops.clear();
      for (const OpRecord& each : recent | std::views::join) {
        if (each.has(OpRecord::kIsForward)) ops.push_back(&each);
      }
    }
    (*archive)->add(*op, *tensor, (*archive)->scratch);
  }
}

void each_archived(c10::function_ref<void(const OpRecord&, std::uint64_t)> visit) {
  Locked<Archive>()->each_record(visit);
}

}  // namespace torchblame::detail
