#include "anomaly/observer/writes.h"

#include <algorithm>
#include <array>

#include "anomaly/autograd/node_trace.h"
#include "anomaly/base/blocks.h"
#include "anomaly/base/progress.h"
#include "anomaly/tensors/storage_map.h"
#include "exceptions/shared_state.h"

namespace torchblame::detail {
namespace {

constexpr std::uint64_t kMaxWrites = 8192;

struct WriteLog {
  std::array<InPlaceWrite, kMaxWrites> ring;
};

struct Renormed : StorageMap<bool> {};

// Saving a tensor takes a reference to it, or to its version counter.
bool may_be_saved(const Operand& written) {
  const at::Tensor& tensor = *written.tensor;
  const c10::VariableVersion& version = tensor.unsafeGetTensorImpl()->version_counter();
  return version.enabled() && (tensor.use_count() > 1 || !version.unique());
}

[[gnu::hot, gnu::noinline, gnu::flatten]] void log_writes(const Call& call) {
  Trace trace = Trace::capture();
  const Locked<WriteLog> log;
  std::uint64_t number = write_count();
  for (const Operand& written : call.results) {
    if (call.results.size() > 1 && !may_be_saved(written)) continue;
    const c10::TensorImpl& impl = *written.tensor->unsafeGetTensorImpl();
    InPlaceWrite& entry = log->ring[number++ % kMaxWrites];
    entry.version_counter = key_of(version_counter_of(impl));
    entry.version = impl.version_counter().current_version();
    entry.op = &call.op;
    entry.step = current_step();
    entry.trace = call.results.size() > 1 ? trace : std::exchange(trace, {});
  }
  set_write_count(number);
}

}  // namespace

void record_writes(const Call& call) {
  if (NodeTrace::are_all_freed() || call.op.special == Special::BatchNorm) return;
  if (std::ranges::any_of(call.results, may_be_saved)) log_writes(call);
}

void note_renormed(const at::Tensor& table) {
  if (const WeakStorage storage = weak_storage_of(table)) Locked<Renormed>()->obtain(storage);
}

bool is_renormed(const WeakStorage& storage) {
  return Locked<Renormed>()->find(storage.id()) != nullptr;
}

std::vector<InPlaceWrite> writes_since(std::uint64_t first) {
  std::vector<InPlaceWrite> writes;
  const Locked<WriteLog> log;
  const std::uint64_t end = write_count();
  for (auto number = std::max(first, end - std::min(end, kMaxWrites)); number < end; ++number) {
    writes.push_back(log->ring[number % kMaxWrites]);
  }
  return writes;
}

}  // namespace torchblame::detail
