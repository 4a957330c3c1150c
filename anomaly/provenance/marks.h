#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "anomaly/provenance/origin.h"

// Which storages hold non-finite values, and where each kind was born.

namespace torchblame::detail {

/// How to refer to a storage without keeping its memory. A held reference pins the address.
struct StorageTraits {
  void (*hold)(const void* storage);
  void (*release)(const void* storage);
  bool (*is_alive)(const void* storage);
};

/// The bytes of a storage from a tensor's first element to its last.
struct Region {
  const void* storage = nullptr;
  const StorageTraits* traits = nullptr;
  std::int64_t begin = 0;
  std::int64_t end = 0;
  bool dense = true;  ///< The tensor covers all of them.
};

struct WeakTensor;

/// An in-place write that brought a new non-finite value into a storage.
struct Write {
  Context context;
  const OpInfo* op = nullptr;
  std::shared_ptr<const WeakTensor> parameter;  ///< If the target was a leaf that requires grad.
};

/// A new value that is harm if its storage turns out to be part of a model or an optimizer.
struct Suspect {
  const void* storage;
  Kind kind;
  OriginPtr origin;
  std::shared_ptr<const Write> write;  ///< Null if the storage was made with the value in it.
};

/// False if the storage certainly has no marks. Takes no lock.
bool may_be_marked(const void* storage);

Origins marks_in(const Region& region);

/// Records that `region` now holds exactly these kinds. `suspect` are those worth an audit.
void replace_marks(const Region& region, const Origins& origins, Kinds suspect = 0,
                   const std::shared_ptr<const Write>& write = nullptr);

/// Records a kind that was found in `region`, leaving the others as they are.
void add_mark(const Region& region, Kind kind, const OriginPtr& origin);

/// Records that a collective will fill `region`: values that turn up there have these origins.
void expect_delivery(const Region& region, const Origins& origins);
Origins expected_delivery(const Region& region);

/// The suspects in living storages since the last call.
std::vector<Suspect> take_suspects();

/// The blamed origins of the computed NaNs in living storages, likeliest first.
std::vector<OriginPtr> living_nans();

/// While the count is above zero, marks outlive their storages, for ops that are judged late.
void pin_marks(int delta);

/// Forgets the storages that have been freed, unless there are many: those go in time anyway.
void prune_marks();

}  // namespace torchblame::detail
