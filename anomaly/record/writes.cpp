#include "anomaly/record/writes.h"

#include <algorithm>
#include <array>

#include "anomaly/base/blocks.h"
#include "anomaly/base/progress.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/record/log.h"
#include "anomaly/record/node_trace.h"
#include "anomaly/tensors/storage_map.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxWrites = 8192;

struct WriteLog {
  std::vector<InPlaceWrite> ring;
  std::size_t count = 0;
};

struct Renormed : StorageMap<bool> {};

// Saving a tensor takes a reference to it, or to its version counter.
bool may_be_saved(const Operand& written) {
  const at::Tensor& tensor = *written.tensor;
  const c10::VariableVersion& version = tensor.unsafeGetTensorImpl()->version_counter();
  return version.enabled() && (tensor.use_count() > 1 || !version.unique());
}

[[gnu::hot, gnu::noinline, gnu::flatten]] void log_writes(Call& call) {
  const Trace& trace = whole_stack_of(call);
  const std::optional<std::int64_t> step = current_step();
  const ThreadLocked<WriteLog> log;
  for (const Operand& written : call.results) {
    if (call.results.size() > 1 && !may_be_saved(written)) continue;
    const c10::TensorImpl& impl = *written.tensor->unsafeGetTensorImpl();
    if (log->ring.size() < kMaxWrites) log->ring.emplace_back();
    log->ring[log->count++ % kMaxWrites] = {next_tick(),
                                            key_of(version_counter_of(impl)),
                                            impl.version_counter().current_version(),
                                            &call.op,
                                            trace,
                                            step};
  }
}

}  // namespace

void record_writes(Call& call) {
  if (NodeTrace::are_all_freed() || call.op.special == Special::BatchNorm) return;
  if (std::ranges::any_of(call.results, may_be_saved)) log_writes(call);
}

void note_renormed(const at::Tensor& table) {
  if (const WeakStorage storage = weak_storage_of(table)) Locked<Renormed>()->obtain(storage);
}

bool is_renormed(const WeakStorage& storage) {
  return Locked<Renormed>()->find(storage.id()) != nullptr;
}

std::vector<InPlaceWrite> writes_after(std::uint64_t tick) {
  std::vector<InPlaceWrite> writes;
  ThreadLocked<WriteLog>::with_all([&](std::span<WriteLog* const> logs) {
    for (const WriteLog* log : logs) {
      std::ranges::copy_if(log->ring, std::back_inserter(writes),
                           [&](const InPlaceWrite& each) { return each.tick > tick; });
    }
  });
  std::ranges::stable_sort(writes, {}, &InPlaceWrite::tick);
  return writes;
}

}  // namespace torchblame::detail
