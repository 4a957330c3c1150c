#include "anomaly/observer/batches.h"

#include <algorithm>
#include <deque>
#include <unordered_map>
#include <utility>

#include <numeric>
#include "anomaly/base/tag_table.h"
#include "anomaly/tensors/tensors.h"
#include "exceptions/shared_state.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxStorages = 1024;

AddressFilter batch_filter;

std::int64_t row_bytes_of(const at::Tensor& tensor, const Batch& batch) {
  const auto memory = memory_of(tensor);
  if (!memory || !covers_storage(*memory) || !memory->impl->is_contiguous() ||
      memory->layout.sizes.empty() || memory->layout.sizes[0] != std::ssize(batch.indices))
    return 0;
  return memory->region.end / memory->layout.sizes[0];
}

struct Batches {
  struct Member {
    std::shared_ptr<const Batch> batch;
    std::int64_t row_bytes;  // It is 0 unless each sample fills one run of bytes in the storage.
  };
  std::unordered_map<const void*, Member> by_storage;
  std::deque<WeakStorage> oldest_first;

  void add(const at::Tensor& tensor, const std::shared_ptr<const Batch>& batch) {
    const void* storage = storage_of(tensor);
    if (storage == nullptr ||
        !by_storage.insert_or_assign(storage, Member{batch, row_bytes_of(tensor, *batch)}).second)
      return;
    batch_filter.add(storage);
    oldest_first.push_back(weak_storage_of(tensor));
    while (oldest_first.size() > kMaxStorages || !oldest_first.front().is_alive()) {
      by_storage.erase(oldest_first.front().address());
      batch_filter.remove(oldest_first.front().address());
      oldest_first.pop_front();
    }
  }
};

}  // namespace

void register_batch(std::span<const at::Tensor> tensors, Batch batch) {
  const auto shared = std::make_shared<const Batch>(std::move(batch));
  const Locked<Batches> batches;
  for (const at::Tensor& tensor : tensors) batches->add(tensor, shared);
  AnyBatch::is_registered_ = true;
}

[[gnu::hot]] void track_batches(const Call& call, ThreadState& thread) {
  for (const Operand& operand : call.operands) {
    const void* storage = storage_of(*operand.tensor);
    if (!batch_filter.may_contain(storage)) continue;
    const Locked<Batches> batches;
    const auto found = batches->by_storage.find(storage);
    if (found == batches->by_storage.end()) continue;
    const std::shared_ptr<const Batch> batch = found->second.batch;
    if (call.op.special == Special::Transfer && !call.results.empty() && thread.batch != batch) {
      batches->add(*call.results[0].tensor, batch);  // It may be a batch fetched ahead.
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
  const auto found = batches->by_storage.find(memory->region.storage);
  if (found == batches->by_storage.end() || found->second.row_bytes == 0) return std::nullopt;
  const std::int64_t offset = std::inner_product(position.begin(), position.end(),
                                                 memory->layout.strides.begin(), std::int64_t{0});
  const auto row = static_cast<std::size_t>(
      (memory->region.begin + (offset * static_cast<std::int64_t>(tensor.itemsize()))) /
      found->second.row_bytes);
  const std::vector<std::string>& indices = found->second.batch->indices;
  return row < indices.size() ? std::optional(indices[row]) : std::nullopt;
}

}  // namespace torchblame::detail
