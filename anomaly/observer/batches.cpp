#include "anomaly/observer/batches.h"

#include <algorithm>
#include <deque>
#include <unordered_map>
#include <utility>

#include "anomaly/base/tag_table.h"
#include "anomaly/tensors/tensors.h"
#include "exceptions/shared_state.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxStorages = 1024;

AddressFilter batch_filter;

struct Batches {
  std::unordered_map<const void*, std::shared_ptr<const Batch>> by_storage;
  std::deque<WeakStorage> oldest_first;

  void add(const at::Tensor& tensor, const std::shared_ptr<const Batch>& batch) {
    const void* storage = storage_of(tensor);
    if (storage == nullptr || !by_storage.insert_or_assign(storage, batch).second) return;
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
    const std::shared_ptr<const Batch> batch = found->second;
    if (call.op.special == Special::Transfer && !call.results.empty() && thread.batch != batch) {
      batches->add(*call.results[0].tensor, batch);  // It may be a batch fetched ahead.
    } else {
      thread.batch = batch;
    }
    return;
  }
}

}  // namespace torchblame::detail
