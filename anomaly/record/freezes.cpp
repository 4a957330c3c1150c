#include "anomaly/record/freezes.h"

#include <utility>

#include "anomaly/base/progress.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/tensors/storage_map.h"
#include "anomaly/tensors/tensors.h"

namespace torchblame::detail {
namespace {

struct Freeze {
  Trace line;
  std::uint64_t tick = 0;
};

struct Freezes : StorageMap<Freeze> {};

Freeze freeze_of(const void* storage) {
  const StorageId id = id_of(storage);
  const Locked<Freezes> freezes;
  const Freeze* found = freezes->find(id);
  return found == nullptr ? Freeze() : *found;
}

void keep_freeze(const at::Tensor& weight, Freeze freeze) {
  if (!freeze.line || !memory_of(weight)) return;
  if (const WeakStorage storage = weak_storage_of(weight))
    Locked<Freezes>()->obtain(storage) = std::move(freeze);
}

}  // namespace

void note_freeze(const at::Tensor& weight) {
  keep_freeze(weight, {Trace::capture(), next_tick()});
}

void carry_freeze_over(const at::Tensor& weight, const at::Tensor& values) {
  if (!weight.requires_grad()) keep_freeze(values, freeze_of(storage_of(weight)));
}

Trace latest_freeze(std::span<const FrozenUse> uses) {
  Freeze latest;
  for (const auto [storage, tick] : uses) {
    Freeze freeze = freeze_of(storage);
    if (latest.tick < freeze.tick && freeze.tick < tick) latest = std::move(freeze);
  }
  return latest.line;
}

}  // namespace torchblame::detail
