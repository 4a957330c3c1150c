#include "anomaly/observer.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <cstdio>

#include "anomaly/accelerator.h"
#include "anomaly/batches.h"
#include "anomaly/bounds.h"
#include "anomaly/collectives.h"
#include "anomaly/cuts.h"
#include "anomaly/device_log.h"
#include "anomaly/evidence.h"
#include "anomaly/kernels.h"
#include "anomaly/op_failure.h"
#include "anomaly/tensors.h"
#include "anomaly/writes.h"

namespace torchblame::detail {
namespace {

template <class Work>
void shielded(const Call& call, Work work) {
  try {
    work();
  } catch (const std::exception& error) {
    // Not through torch's warnings, which a program can turn into errors.
    static std::atomic<bool> said{false};
    if (!said.exchange(true)) {
      std::fprintf(stderr,
                   "torchblame could not observe %s, so its reports may be incomplete: %s\n",
                   call.op.name.c_str(), error.what());
    }
  }
}

bool reads_device(const Call& call) {
  return std::ranges::any_of(call.operands,
                             [](const Operand& operand) { return operand.tensor->is_cuda(); });
}

// The common case, in as little code as can be: a small, dense float32 result on the CPU.
bool is_plainly_finite(const Operand& result) {
  constexpr c10::DispatchKeySet kPlain =
      c10::DispatchKeySet({c10::DispatchKey::CPU, c10::DispatchKey::AutogradCPU,
                           c10::DispatchKey::ADInplaceOrView, c10::DispatchKey::AutocastCPU});
  const c10::TensorImpl& impl = *result.tensor->unsafeGetTensorImpl();
  if (!kPlain.isSupersetOf(impl.key_set()) || impl.dtype() != c10::kFloat ||
      !impl.is_non_overlapping_and_dense()) {
    return false;
  }
  const c10::StorageImpl* storage = storage_of(*result.tensor);
  if (storage == nullptr) return false;
  const auto end = static_cast<std::size_t>(impl.storage_offset() + impl.numel()) * sizeof(float);
  if (storage->nbytes() >= kMinBoundedBytes || end > storage->nbytes() ||
      (result.access != Access::Read && may_be_marked(storage))) {
    return false;
  }
  const auto* data = static_cast<const std::byte*>(storage->data());
  return data != nullptr && scan_dense(data + (impl.storage_offset() * std::int64_t{sizeof(float)}),
                                       impl.numel(), kFloat32)
                                    .kinds == 0;
}

void scan_results(const Call& call) {
  c10::SmallVector<std::pair<const Operand*, Kinds>, 2> non_finite;
  c10::SmallVector<Region, 4> cleaned;
  for (const Operand& result : call.results) {
    if (is_plainly_finite(result)) continue;
    const auto memory = encoding_of(result.tensor->scalar_type()) == nullptr
                            ? std::nullopt
                            : memory_of(*result.tensor);
    if (!memory) {
      if (result.access != Access::Read && is_large(*result.tensor))
        forget_bound(storage_of(*result.tensor));
      continue;
    }
    if (!memory->on_cpu()) {
      log_device_result(call, result, *memory);
    } else if (const Kinds kinds = is_large(*result.tensor) ? bound_or_scan(call, *memory)
                                                            : scan_memory(*memory).kinds;
               kinds != 0) [[unlikely]] {
      non_finite.emplace_back(&result, kinds);
    } else if (result.access != Access::Read && may_be_marked(memory->region.storage)) {
      cleaned.push_back(memory->region);
    }
  }
  // The value may have come from a device, whose ops have not been judged yet.
  if (!non_finite.empty() && reads_device(call)) settle_device_log();
  for (const auto& [result, kinds] : non_finite) attribute_result(call, *result, kinds);
  // Last, since one result's old marks may explain another's values.
  for (const Region& region : cleaned) replace_marks(region, {});
}

}  // namespace

std::atomic<bool> observing_ops{false};

void set_observing(bool on) {
  if (observing_ops.exchange(on) != on) forget_bounds();
}

Observation::Observation(Call& call, ThreadState& thread)
    : call_(call), thread_(thread), hides_(call.op.custom ? 0 : 1) {
  thread.hidden += hides_;
  shielded(call, [&] {
    if (has_new_ops()) [[unlikely]]
      register_kernels();
    if (call.op.written != 0) {
      const bool reads_statistics =
          call.op.special == Special::BatchNorm && call.number("training") == 0.0;
      for (Operand& operand : call.operands) {
        if (reads_statistics && call.name_of(operand).starts_with("running_")) {
          operand.access = Access::Read;
        }
        if (operand.access != Access::Read) call.results.push_back(operand);
      }
      record_writes(call, thread);
      recall_overwritten_bound(call);
    }
    if (call.op.special == Special::Collective) note_collective(call);
    if (call.op.indexes && reads_device(call)) accelerator().check_indices(call);
  });
}

void Observation::finish() {
  shielded(call_, [&] {
    if (call_.op.special == Special::Collective) return;
    if (!thread_.is_updating || c10::GradMode::is_enabled()) track_cuts(call_, thread_);
    if (has_batches()) track_batches(call_, thread_);
    if (call_.op.special == Special::Item) {
      note_item(call_);
    } else if (call_.op.special != Special::Detach && call_.op.special != Special::Lift) {
      scan_results(call_);
    }
  });
}

void Observation::fail(const std::exception& error) {
  if (call_.op.written != 0) forget_bounds();  // It may have written a part.
  shielded(call_, [&] { record_op_failure(call_, error); });
}

}  // namespace torchblame::detail
