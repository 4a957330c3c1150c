#include "anomaly/record/batches.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "anomaly/base/addresses.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/tensors/tensors.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxStorages = 1024;
constexpr std::size_t kSpareStorages = 4;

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
  };
  RecordMap<StorageId, Member> by_storage;
  RecordDeque<WeakStorage> oldest_first;
  std::size_t limit = kSpareStorages;

  const Member* find(const void* storage) const {
    const auto found = by_storage.find(id_of(storage));
    return found == by_storage.end() ? nullptr : &found->second;
  }

  void add(const at::Tensor& tensor, const std::shared_ptr<const Batch>& batch) {
    WeakStorage storage = weak_storage_of(tensor);
    if (!storage ||
        !by_storage.insert_or_assign(storage.id(), Member{batch, row_bytes_of(tensor, *batch)})
             .second)
      return;
    batch_filter.add(storage.last_address());
    oldest_first.push_back(std::move(storage));
    if (oldest_first.size() > kMaxStorages) {
      forget(oldest_first.front());
      oldest_first.pop_front();
    } else if (oldest_first.size() > limit) {
      std::erase_if(oldest_first, [&](const WeakStorage& each) {
        if (is_alive(each)) return false;
        forget(each);
        return true;
      });
      limit = oldest_first.size() + (oldest_first.size() / 2) + kSpareStorages;
    }
  }

  void forget(const WeakStorage& storage) {
    by_storage.erase(storage.id());
    batch_filter.remove(storage.last_address());
  }
};

}  // namespace

void register_batch(std::span<const at::Tensor> tensors, Batch batch) {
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
