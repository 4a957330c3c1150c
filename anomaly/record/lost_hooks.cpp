#include "anomaly/record/lost_hooks.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <utility>

#include "anomaly/base/shared_state.h"
#include "anomaly/tensors/storage_map.h"
#include "anomaly/tensors/tensors.h"

namespace torchblame::detail {
namespace {

struct LostHooks : StorageMap<Trace> {};

bool has_accumulator_hooks(const at::Tensor& weight) {
  const auto accumulator = torch::autograd::impl::try_get_grad_accumulator(weight);
  return accumulator && !accumulator->post_hooks().empty();
}

}  // namespace

void note_loss_of_hooks(const at::Tensor& weight, const at::Tensor& values) {
  if (!weight.requires_grad() || !memory_of(weight) || !memory_of(values)) return;
  const bool is_converted = weight.dtype() != values.dtype() || weight.device() != values.device();
  Trace line = is_converted && has_accumulator_hooks(weight) ? Trace::capture()
                                                             : line_that_lost_hooks(weight);
  if (const WeakStorage storage = line ? weak_storage_of(values) : WeakStorage())
    Locked<LostHooks>()->obtain(storage) = std::move(line);
}

Trace line_that_lost_hooks(const at::Tensor& weight) {
  if (has_accumulator_hooks(weight)) return {};
  const StorageId id = id_of(storage_of(weight));
  const Locked<LostHooks> lines;
  const Trace* found = lines->find(id);
  return found == nullptr ? Trace() : *found;
}

}  // namespace torchblame::detail
