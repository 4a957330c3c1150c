#include "anomaly/record/batches.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "anomaly/base/per_thread.h"
#include "anomaly/base/progress.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/tensors/storage_map.h"
#include "anomaly/tensors/tensors.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxStorages = 1024;

AddressFilter batch_filter;

std::int64_t row_bytes_of(const at::Tensor& tensor, const Batch& batch) {
  const auto memory = memory_of(tensor);
  if (!batch.is_stacked || !memory || !covers_storage(*memory) || !memory->impl->is_contiguous() ||
      memory->layout.sizes.empty() || memory->layout.sizes[0] != std::ssize(batch.indices))
    return 0;
  return memory->region.end / memory->layout.sizes[0];
}

struct Batches {
  struct Member {
    std::shared_ptr<const Batch> batch;
    std::int64_t row_bytes;  // This is 0 unless each sample fills one run of bytes in the storage.
    std::size_t serial;
  };
  StorageMap<Member> by_storage{batch_filter};
  std::size_t added = 0;

  const Member* find(const void* storage) { return by_storage.find(id_of(storage)); }

  void add(const at::Tensor& tensor, const std::shared_ptr<const Batch>& batch) {
    const WeakStorage storage = weak_storage_of(tensor);
    if (!storage) return;
    by_storage.obtain(storage) = {batch, row_bytes_of(tensor, *batch), ++added};
    if (by_storage.size() < 2 * kMaxStorages) return;
    by_storage.erase_if([&](const WeakStorage&, const Member& each) {
      return each.serial + kMaxStorages <= added;
    });
  }
};

struct LatestBatch {
  std::uint64_t tick = 0;
};

}  // namespace

void register_batch(std::span<const at::Tensor> tensors, Batch batch) {
  batch.until = next_tick();
  batch.since = std::exchange(per_thread<LatestBatch>().tick, batch.until);
  const auto shared = make_record<Batch>(std::move(batch));
  const Locked<Batches> batches;
  for (const at::Tensor& tensor : tensors) batches->add(tensor, shared);
  AnyBatch::is_registered_ = true;
}

[[gnu::hot]] void track_batches(const Call& call, ThreadState& thread) {
  for (const Operand& operand : call.operands) {
    const void* storage = storage_of(*operand.tensor);
    if (!batch_filter.may_contain(storage)) continue;
    const Locked<Batches> batches;
    const Batches::Member* found = batches->find(storage);
    if (found == nullptr) continue;
    const std::shared_ptr<const Batch> batch = found->batch;
    if (call.op.special == Special::Transfer && !call.results.empty() && thread.batch != batch) {
      batches->add(*call.results[0].tensor, batch);  // The source may be a batch fetched ahead.
    } else {
      thread.batch = batch;
    }
    return;
  }
}

std::shared_ptr<const Batch> batch_fetched_at(std::uint64_t tick) {
  const auto spans = [&](const auto& batch) { return batch->since < tick && tick < batch->until; };
  std::shared_ptr<const Batch> found = thread_state().batch;
  if (found && spans(found)) return found;
  found.reset();
  Locked<Batches>()->by_storage.each([&](const WeakStorage&, const Batches::Member& member) {
    if (spans(member.batch)) found = member.batch;
  });
  return found;
}

std::optional<std::string> sample_at(const at::Tensor& tensor,
                                     std::span<const std::int64_t> position) {
  const auto memory = memory_of(tensor);
  if (!memory || memory->layout.strides.size() != position.size()) return std::nullopt;
  const Locked<Batches> batches;
  const Batches::Member* found = batches->find(memory->region.storage);
  if (found == nullptr || found->row_bytes == 0) return std::nullopt;
  const std::int64_t offset = std::inner_product(position.begin(), position.end(),
                                                 memory->layout.strides.begin(), std::int64_t{0});
  const auto row = static_cast<std::size_t>(
      (memory->region.begin + (offset * static_cast<std::int64_t>(tensor.itemsize()))) /
      found->row_bytes);
  const auto& indices = found->batch->indices;
  return row < indices.size() ? std::optional(indices[row]) : std::nullopt;
}

}  // namespace torchblame::detail
