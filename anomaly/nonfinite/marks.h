#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "anomaly/nonfinite/origin.h"
#include "anomaly/tensors/scan.h"
#include "anomaly/tensors/storages.h"

// Which storages hold non-finite values, and where each kind was born.

namespace torchblame::detail {

class WeakView;

/// An in-place write that brought a new non-finite value into a storage.
struct Write {
  Context context;
  const OpInfo* op = nullptr;
  std::shared_ptr<const WeakView> parameter;  ///< If the target was a leaf that requires grad.
};

/// A new value that is harm if its storage turns out to be part of a model or an optimizer.
struct Suspect {
  WeakStorage storage;
  NonFinite kind;
  OriginPtr origin;
  std::shared_ptr<const Write> write;  ///< Null if the storage was made with the value in it.
  /// A line is the hash of the stacks of the op that made or wrote the storage.
  std::uint64_t line;
};

/// The kinds in a result that are worth an audit. The other fields are those of `Suspect`.
struct NewSuspects {
  Kinds kinds = 0;
  std::shared_ptr<const Write> write;
  std::uint64_t line = 0;
};

/// False if a living storage certainly has no marks. For most of those it takes no lock.
bool may_be_marked(const void* storage);

Origins marks_in(const Region& region);

/// Records that `region` now holds exactly these kinds.
void replace_marks(const Region& region, const Origins& origins, const NewSuspects& suspects = {});

/// Records a kind that was found in `region`, leaving the others as they are.
void add_mark(const Region& region, NonFinite kind, const OriginPtr& origin);

/// Some of `region` has been overwritten, so its marks may be about values that are gone.
void doubt_marks(const Region& region);

/// Drops the short marks that `written` overlaps, if their values are gone. `storage` is all the
/// bytes that the region lies in.
void recheck_short_marks(const Region& written, std::span<const std::byte> storage,
                         const Encoding& encoding);
bool has_doubtful_marks(const Region& region);

/// False if there is certainly none. It takes no lock.
bool is_any_mark_doubtful();

/// Records that `region` holds only these kinds.
void confirm_marks(const Region& region, Kinds held);

/// Records that a collective will fill `region`: values that turn up there have these origins.
void expect_collective(const Region& region, const Origins& origins);
/// This is empty once the run has moved on, or the program has overwritten the storage.
Origins expected_from_collective(const Region& region);
void forget_collective(const Region& region);

/// The lines of the suspects that `take_suspects` would give.
std::vector<std::uint64_t> lines_of_suspects();

/// The suspects in living storages since the last call.
std::vector<Suspect> take_suspects();

/// The suspect of a NaN in this living storage. It stays a suspect.
std::optional<Suspect> suspect_nan_in(const void* storage);

/// One kind of value that a living storage holds.
struct LivingValue {
  WeakStorage storage;
  NonFinite kind;
  OriginPtr origin;
};
/// The result lacks what ops have made that are yet to be scanned. `living_values` has that too.
std::vector<LivingValue> marked_values();

/// While they are pinned, marks outlive their storages, for ops that are judged late.
void pin_marks(bool on);

/// Forgets the storages that have been freed, unless there are many: those go in time anyway.
void prune_marks();

}  // namespace torchblame::detail
