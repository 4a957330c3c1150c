#include "anomaly/writes.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "anomaly/node_trace.h"
#include "exceptions/shared_state.h"

namespace torchblame::detail {
namespace {

constexpr std::uint64_t kMaxWrites = 8192;

struct WriteLog {
  std::array<InPlaceWrite, kMaxWrites> ring;
};

std::atomic<std::uint64_t> writes_logged{0};

// Saving a tensor takes a reference to it, or to its version counter.
bool may_be_saved(const at::Tensor& tensor) {
  const c10::VariableVersion& version = tensor.unsafeGetTensorImpl()->version_counter();
  return version.enabled() && (tensor.use_count() > 1 || !version.unique());
}

}  // namespace

std::uint64_t write_count() {
  return writes_logged.load(std::memory_order_relaxed);
}

void record_writes(const Call& call, const ThreadState& thread) {
  if (NodeTrace::live_count() == 0 || call.op.special == Special::BatchNorm) return;
  std::optional<Trace> trace;
  for (const Operand& written : call.results) {
    if (!may_be_saved(*written.tensor)) continue;
    if (!trace) trace = Trace::capture();
    const c10::TensorImpl& impl = *written.tensor->unsafeGetTensorImpl();
    const Locked<WriteLog> log;
    const std::uint64_t number = write_count();
    log->ring[number % kMaxWrites] = {version_counter_of(impl),
                                      impl.version_counter().current_version(), &call.op, *trace,
                                      thread.step};
    writes_logged.store(number + 1, std::memory_order_relaxed);
  }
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
