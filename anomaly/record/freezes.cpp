#include "anomaly/record/freezes.h"

#include <algorithm>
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

void note_requires_grad(const at::Tensor& weight) {
  if (!weight.requires_grad()) return keep_freeze(weight, {Trace::capture(), next_tick()});
  const StorageId id = id_of(storage_of(weight));
  const Locked<Freezes> freezes;
  if (Freeze* undone = freezes->find(id)) *undone = {};
}

void carry_freeze_over(const at::Tensor& weight, const at::Tensor& values) {
  if (!weight.requires_grad()) keep_freeze(values, freeze_of(storage_of(weight)));
}

std::vector<Trace> freezing_lines(std::span<const FrozenUse> uses) {
  std::vector<Freeze> freezes;
  for (const auto [storage, tick] : uses) {
    if (Freeze freeze = freeze_of(storage); freeze.line && freeze.tick < tick)
      freezes.push_back(std::move(freeze));
  }
  std::ranges::sort(freezes, std::greater<>(), &Freeze::tick);
  std::vector<Trace> lines;
  for (const Freeze& each : freezes) {
    if (std::ranges::count(lines, each.line) == 0) lines.push_back(each.line);
  }
  return lines;
}

}  // namespace torchblame::detail
