#include "anomaly/observer/batches.h"

#include <algorithm>
#include <deque>
#include <unordered_map>
#include <utility>

#include "anomaly/autograd/node_trace.h"
#include "anomaly/base/tag_table.h"
#include "anomaly/explain/births.h"
#include "anomaly/provenance/call_probe.h"
#include "anomaly/tensors/tensors.h"
#include "exceptions/shared_state.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxStorages = 1024;

AddressFilter filter;

struct Batches {
  std::unordered_map<const void*, std::shared_ptr<const Batch>> by_storage;
  std::deque<const void*> oldest_first;

  void add(const void* storage, const std::shared_ptr<const Batch>& batch) {
    if (storage == nullptr || !by_storage.insert_or_assign(storage, batch).second) return;
    kStorageTraits.hold(storage);
    filter.add(storage);
    oldest_first.push_back(storage);
    while (oldest_first.size() > kMaxStorages || !kStorageTraits.is_alive(oldest_first.front())) {
      by_storage.erase(oldest_first.front());
      filter.remove(oldest_first.front());
      kStorageTraits.release(oldest_first.front());
      oldest_first.pop_front();
    }
  }
};

std::vector<std::string> samples_with(Kind kind, const Memory& memory, const Batch& batch) {
  const Layout& layout = memory.layout;
  if (layout.sizes.empty() || std::cmp_not_equal(layout.sizes[0], batch.indices.size())) {
    return batch.indices;
  }
  std::vector<std::string> samples;
  Layout row = layout;
  row.sizes = layout.sizes.subspan(1);
  row.strides = layout.strides.subspan(1);
  for (const std::string& index : batch.indices) {
    if ((scan(row).kinds & kind) != 0) samples.push_back(index);
    row.data += layout.strides[0] * layout.lanes * layout.encoding->width;
  }
  return samples;
}

}  // namespace

std::atomic<bool> any_batch_adopted{false};

std::vector<BatchFlaw> examine_batch(std::span<const at::Tensor> tensors, const Batch& batch,
                                     bool in_worker) {
  std::vector<BatchFlaw> flaws;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto memory = memory_of(tensors[i]);
    if (!memory || !memory->on_cpu() || !memory->is_floating()) continue;
    const Kinds kinds = scan_memory(*memory).kinds;
    const Origins marked = marks_in(memory->region);
    for (const Kind kind : kEachKind) {
      if ((kinds & kind) == 0) continue;
      const OriginPtr& origin = marked[kind];
      BatchFlaw flaw{i,
                     kind,
                     origin && origin->source == Source::Literal,
                     {samples_with(kind, *memory, batch), std::nullopt}};
      if (origin && !in_worker) {
        add_mark(memory->region, kind,
                 with_note(*origin, std::make_shared<LoaderNote>(std::move(flaw.note))));
        continue;
      }
      if (origin && origin->blamed().source == Source::Computed) {
        flaw.note.from_worker = describe_birth(*origin);
      }
      flaws.push_back(std::move(flaw));
    }
  }
  return flaws;
}

void adopt_batch(std::span<const at::Tensor> tensors, Batch batch, std::vector<BatchFlaw> flaws) {
  for (BatchFlaw& flaw : flaws) {
    const auto memory =
        flaw.tensor < tensors.size() ? memory_of(tensors[flaw.tensor]) : std::nullopt;
    if (!memory) continue;
    static const OpInfo& loader = pseudo_op("a DataLoader worker");
    const bool has_birth = flaw.note.from_worker.has_value();
    const Source unborn = flaw.is_literal ? Source::Literal : Source::Outside;
    auto origin = make_origin(flaw.kind, has_birth ? Source::Computed : unborn,
                              has_birth || flaw.is_literal ? &loader : nullptr, current_context());
    origin->loader = std::make_shared<LoaderNote>(std::move(flaw.note));
    add_mark(memory->region, flaw.kind, origin);
  }
  const auto shared = std::make_shared<const Batch>(std::move(batch));
  const Locked<Batches> batches;
  for (const at::Tensor& tensor : tensors) batches->add(storage_of(tensor), shared);
  any_batch_adopted = true;
}

[[gnu::hot]] void track_batches(const Call& call, ThreadState& thread) {
  for (const Operand& operand : call.operands) {
    const void* storage = storage_of(*operand.tensor);
    if (!filter.may_contain(storage)) continue;
    const Locked<Batches> batches;
    const auto found = batches->by_storage.find(storage);
    if (found == batches->by_storage.end()) continue;
    const std::shared_ptr<const Batch> batch = found->second;
    if (call.op.special == Special::Transfer && !call.results.empty() && thread.batch != batch) {
      batches->add(storage_of(*call.results[0].tensor), batch);  // It may be a batch fetched ahead.
    } else {
      thread.batch = batch;
    }
    return;
  }
}

}  // namespace torchblame::detail
