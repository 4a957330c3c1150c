#include "anomaly/observer/results.h"

#include <atomic>
#include <cmath>
#include <utility>

#include "anomaly/base/thread_state.h"
#include "anomaly/base/torch_compat.h"
#include "anomaly/nonfinite/call_probe.h"
#include "anomaly/nonfinite/collectives.h"
#include "anomaly/nonfinite/compiled_tries.h"
#include "anomaly/nonfinite/deferred/journal.h"
#include "anomaly/nonfinite/escapes.h"
#include "anomaly/nonfinite/looks.h"
#include "anomaly/nonfinite/unscanned.h"
#include "anomaly/ops/bounds.h"
#include "anomaly/ops/footprint.h"
#include "anomaly/record/node_trace.h"
#include "anomaly/tensors/tensors.h"

namespace torchblame::detail {
namespace {

std::atomic<NanListener> nan_listener{nullptr};

// Such a copy returns before its values have arrived.
bool is_still_copying(const Call& call) {
  return call.op.special == Special::Transfer && call.reads_device() &&
         call.number("non_blocking") == 1.0;
}

struct NonFiniteResult {
  const Operand* result;
  Kinds kinds;
  // The values lie in here, and the rest of the result was not written.
  std::optional<Region> part;
};

// A write of a part may have removed the last bad value of a mark that it does not cover.
void recheck_marks_near(const Region& written, const Memory& target) {
  const auto& storage = *static_cast<const c10::StorageImpl*>(written.storage);
  recheck_short_marks(written, {data_of(storage), storage.nbytes()}, *target.layout.encoding);
}

[[gnu::noinline]] bool scan_written_part(const Call& call, const Operand& result,
                                         const Memory& memory,
                                         c10::SmallVectorImpl<NonFiniteResult>& non_finite) {
  const auto footprint = Footprint::of(call, result, memory);
  if (!footprint) return false;
  const Scan scan = footprint->scan();
  note_scan(call, *result.tensor, scan, true);
  if (may_be_marked(memory.region.storage)) {
    const Region written = footprint->hull(false);
    recheck_marks_near(written, memory);
    doubt_marks(written);
  }
  if (scan.kinds != 0) non_finite.push_back({&result, scan.kinds, footprint->hull(true)});
  return true;
}

// The value may have come from a device, whose ops have not been judged yet.
[[gnu::noinline, gnu::cold]] void trace_operands_on_device(const Call& call) {
  for (const Operand& operand : call.operands) {
    const at::Tensor& tensor = *operand.tensor;
    if (tensor.is_cuda()) update_marks(tensor, is_scalar(tensor) ? Purpose::Harm : Purpose::Upkeep);
  }
}

[[gnu::noinline, gnu::cold]] void attribute_all(const Call& call,
                                                std::span<const NonFiniteResult> non_finite) {
  const Repetition second = call.compiled != nullptr ? repeat_finished_call(call) : Repetition();
  if (second.end) thread_state().second_run_end = second.end;
  for (const auto& [result, kinds, part] : non_finite) {
    const auto index = static_cast<std::size_t>(result - call.results.data());
    attribute_result(call, *result, kinds, part,
                     second.origins.empty() ? nullptr : &second.origins[index]);
  }
}

// The op is a candidate for a bad value that turns up there later.
[[gnu::noinline, gnu::cold]] void note_padded(const Call& call, const at::Tensor& result) {
  forget_bound(storage_of(result));
  if (call.op.has(kLeavesGaps)) note_unscanned(weak_storage_of(result), call.op, current_context());
}

constexpr std::int64_t kGlance = 4096;

// The result is empty where the answer would take a wait, or a long scan.
std::optional<bool> is_bad_at_a_glance(const Call& call, const Memory& memory) {
  if (call.op.special == Special::Item) return !std::isfinite(call.item);
  // autograd detaches each result that it saves.
  const std::int64_t limit = call.op.special == Special::Detach ? 1 : kGlance;
  if (!memory.on_cpu() || memory.impl->numel() > limit) return std::nullopt;
  return scan_memory(memory).kinds != 0;
}

}  // namespace

void confirm_marks_of_targets(const Call& call) {
  for (const Operand& target : call.results) {
    if (target.access != Access::Update || !may_be_marked(storage_of(*target.tensor)) ||
        may_write_part(call))
      continue;
    const auto memory = memory_of(*target.tensor);
    if (memory && memory->on_cpu() && memory->is_floating() && has_doubtful_marks(memory->region)) {
      confirm_marks(memory->region, scan_memory(*memory).kinds);
    }
  }
}

[[gnu::hot, gnu::noinline]] void scan_results(const Call& call, std::span<const Operand> results) {
  c10::SmallVector<NonFiniteResult, 2> non_finite;
  c10::SmallVector<Memory, 2> cleaned;
  for (const Operand& result : results) {
    const at::Tensor& tensor = *result.tensor;
    if (!tensor.is_cpu()) continue;
    if (call.op.pads(static_cast<std::size_t>(&result - call.results.data()))) [[unlikely]] {
      note_padded(call, tensor);
      continue;
    }
    const auto memory =
        encoding_of(tensor.scalar_type()) == nullptr ? std::nullopt : memory_of(tensor);
    if (memory && result.access == Access::Update && is_large(tensor) && may_write_part(call) &&
        scan_written_part(call, result, *memory, non_finite)) {
      continue;
    }
    Scan scan;
    if (memory && !is_still_copying(call)) {
      scan = scan_memory(*memory);
      if (is_large(tensor)) {
        note_scan(call, tensor, scan, false);
      } else if (memory->impl != tensor.unsafeGetTensorImpl()) {
        note_scan(call, sparse_values(*tensor.unsafeGetTensorImpl()), scan, false);
      }
    } else if (is_large(tensor)) {
      forget_bound(storage_of(tensor));
    }
    if (scan.kinds != 0) [[unlikely]] {
      non_finite.push_back({&result, scan.kinds, std::nullopt});
    } else if (memory && result.access != Access::Read && may_be_marked(memory->region.storage)) {
      cleaned.push_back(*memory);
      // A backend's own thread, which has no stack, may still be in the middle of the collective.
      if (has_peers() && result.access == Access::Overwrite && covers_storage(*memory) &&
          Trace::capture_call().trace)
        forget_collective(memory->region);
    }
  }
  if (!non_finite.empty() && call.reads_device()) trace_operands_on_device(call);
  if (!non_finite.empty()) attribute_all(call, non_finite);
  // This comes last, since one result's old marks may explain another's values.
  for (const Memory& memory : cleaned) {
    replace_marks(memory.region, {});
    recheck_marks_near(memory.region, memory);
  }
  for (const auto& [result, kinds, part] : non_finite) {
    const auto tell = nan_listener.load();
    if (tell && (kinds & kNaN) != 0 && !thread_state().is_updating &&
        thread_state().second_run == nullptr)
      tell(call.op, *result->tensor, result->access != Access::Read);
  }
}

void on_nan_result(NanListener tell) {
  nan_listener = tell;
}

void mark_sent_values(const Call& call) {
  // Gradients have been scanned, and on all ranks but one a broadcast sends nothing.
  if (is_in_backward_pass() || call.op.is(Math::Broadcast) || is_cpu_journaled()) return;
  for (const Operand& operand : call.operands) {
    const auto memory = is_sent(call, operand) ? memory_of(*operand.tensor) : std::nullopt;
    if (!memory || !memory->on_cpu() || !memory->is_floating()) continue;
    if (const Kinds kinds = scan_memory(*memory).kinds; kinds != 0)
      origins_of(*operand.tensor, kinds, call.op);
  }
}

void observe_look(const Call& call) {
  if (thread_state().second_run != nullptr && call.op.is(Special::Item)) return;
  for (const Operand& operand : call.operands) {
    const at::Tensor& tensor = *operand.tensor;
    if (tensor.is_cpu() && !is_cpu_journaled() && !may_be_marked(storage_of(tensor))) continue;
    const auto memory = memory_of(tensor);
    if (!memory || !memory->is_floating() || operand.access == Access::Overwrite) continue;
    if (!tensor.is_cpu() || is_cpu_journaled()) {
      const std::optional<bool> is_bad = is_bad_at_a_glance(call, *memory);
      if (!is_bad) {
        // A tensor that NumPy is to read is copied to the host first.
        if (call.op.special != Special::Detach) note_look(call, *memory, false);
        continue;
      }
      if (!*is_bad) continue;
      update_marks(tensor,
                   is_scalar(tensor) && tensor.requires_grad() ? Purpose::Harm : Purpose::Upkeep);
    }
    // Without our kernels a GPU's tensor has no marks yet.
    note_look(call, *memory, tensor.is_cpu() || accelerator().can_scan(tensor.device()));
    if (call.op.special != Special::Item) continue;
    note_item(tensor, call.item);
    note_exit(tensor, FindingForm::Item, std::isnan(call.item));
  }
}

}  // namespace torchblame::detail
