#include "anomaly/observer/observer.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <span>
#include <utility>

#include "anomaly/autograd/node_trace.h"
#include "anomaly/journal/journal.h"
#include "anomaly/makers/record.h"
#include "anomaly/observer/batches.h"
#include "anomaly/observer/cuts.h"
#include "anomaly/observer/looking.h"
#include "anomaly/observer/op_failure.h"
#include "anomaly/observer/results.h"
#include "anomaly/observer/writes.h"
#include "anomaly/ops/accelerator.h"
#include "anomaly/ops/bounds.h"
#include "anomaly/provenance/collectives.h"
#include "anomaly/provenance/marks.h"
#include "anomaly/survey/records.h"
#include "anomaly/tensors/tensors.h"
#include "exceptions/own_errors.h"

namespace torchblame::detail {
namespace {

std::atomic<void (*)()> deferred_work{nullptr};

[[gnu::noinline, gnu::cold]] void run_deferred_work() {
  if (const auto work = deferred_work.exchange(nullptr)) work();
}

template <class Work>
void observe_safely(const Call& call, Work work) {
  try {
    work();
  } catch (const std::exception& error) {
    announce_own_error(call.op.name, error.what());
  }
}

// 0 for a dtype that is always finite, and all ones for one that needs a proper scan.
const auto kExponents = [] {
  std::array<std::uint64_t, c10::NumScalarTypes> exponents{};
  for (std::size_t type = 0; type < exponents.size(); ++type) {
    const Encoding* encoding = encoding_of(static_cast<c10::ScalarType>(type));
    if (encoding != nullptr)
      exponents[type] = encoding->width > 1 ? exponents_of(*encoding) : ~0ULL;
  }
  return exponents;
}();

// The common case. A small storage is read whole, which needs no look at strides.
bool is_plainly_finite(const Call& call, const Operand& result) {
  const c10::StorageImpl* storage = plain_storage_of(*result.tensor);
  if (storage == nullptr) return false;
  const bool may_clean = result.access != Access::Read && may_be_marked(storage);
  if (storage->nbytes() >= kMinBoundedBytes) return !may_clean && is_bounded(call, *result.tensor);
  const std::uint64_t exponents =
      kExponents[static_cast<std::size_t>(result.tensor->scalar_type())];
  if (exponents == 0) return true;
  const std::byte* data = data_of(*storage);
  return exponents != ~0ULL && data != nullptr && !may_clean &&
         is_all_finite({data, storage->nbytes()}, exponents);
}

[[gnu::noinline, gnu::cold]] void prepare_unusual(Call& call) {
  if (call.op.special == Special::BatchNorm && call.number("training") == 0.0) {
    // Only the running statistics, and any `out=` tensors, count as written.
    for (Operand& operand : call.operands) {
      if (operand.access == Access::Update) operand.access = Access::Read;
    }
  }
  if (call.op.special == Special::Collective) {
    mark_sent_values(call);
    note_collective(call);
  }
  if (call.op.special == Special::Renorm) note_renormed(*call.operands[0].tensor);
  if (call.op.is_seeded || call.op.has(kAssertsFinite)) prepare_entry(call);
  if (call.op.takes_indices() && call.reads_device()) accelerator().check_indices(call);
}

[[gnu::noinline, gnu::cold]] void run_before_write(const Call& call, ThreadState& thread) {
  if (call.op.written != 0)
    frontend().run_inside_op(std::exchange(thread.before_next_write, nullptr));
}

// A collective fills its first argument, although its schema does not say so.
[[gnu::noinline, gnu::cold]] bool prepare_collective_entry(Call& call) {
  call.results.clear();
  for (Operand& operand : call.operands) {
    if (operand.argument != 0) continue;
    operand.access = call.op.has(kSendsTarget) ? Access::Update : Access::Overwrite;
    call.results.push_back(operand);
  }
  return is_cpu_journaled() || call.reads_device();
}

// A small tensor from a list is mostly gone when a result must be computed from it again.
[[gnu::noinline, gnu::cold]] bool is_finite_constant(const Call& call) {
  const c10::StorageImpl* storage = plain_storage_of(*call.operands[0].tensor);
  return storage != nullptr && storage->resizable() && storage->nbytes() <= kMaxConstantBytes &&
         is_plainly_finite(call, call.operands[0]);
}

// `numpy()` goes through `detach`.
bool is_look(Special special) {
  return special == Special::Test || special == Special::Repair || special == Special::Item ||
         special == Special::Detach;
}

[[gnu::noinline, gnu::cold]] bool has_node(const Call& call) {
  const auto requires_grad = [](const Operand& each) { return each.tensor->requires_grad(); };
  const auto is_floating = [](const Operand& each) {
    return encoding_of(each.tensor->scalar_type()) != nullptr;
  };
  return c10::GradMode::is_enabled() && call.op.special != Special::Detach &&
         std::ranges::any_of(call.operands, requires_grad) &&
         std::ranges::any_of(call.results, is_floating);
}

}  // namespace

void run_after_next_op(void (*work)()) {
  deferred_work = work;
}

// These two run between torch's ops, which leave none of their code in the cache. So their cost is
// their length, and whatever is rare must stay out of line.

[[gnu::hot, gnu::flatten]] void Observation::begin() {
  if (!is_scanning_ops()) return;
  if (thread_.before_next_write) [[unlikely]]
    run_before_write(call_, thread_);
  observe_safely(call_, [&] {
    if (call_.op.is_unusual) [[unlikely]]
      prepare_unusual(call_);
    if (call_.op.written == 0) return;
    for (const Operand& operand : call_.operands) {
      if (operand.access != Access::Read) call_.results.push_back(operand);
    }
    record_writes(call_);
    if (is_any_mark_doubtful()) [[unlikely]]
      confirm_marks_of_targets(call_);
    if (call_.results.size() == 1 && is_large(*call_.results[0].tensor)) {
      recall_overwritten_bound(call_);
    }
  });
}

[[gnu::hot, gnu::flatten]] bool Observation::finish() {
  bool is_for_journal = false;
  observe_safely(call_, [&] {
    if (deferred_work.load(std::memory_order_relaxed) != nullptr) run_deferred_work();
    if (thread_.has_unfinished_trace) [[unlikely]]
      finish_node_trace(has_node(call_));
    if (!is_scanning_ops()) return;
    if (thread_.surveying >= Surveying::Weights) [[unlikely]]
      survey_call(call_, thread_, may_make_operands(thread_));
    const Special special = call_.op.special;
    if (special == Special::Collective) {
      is_for_journal = prepare_collective_entry(call_);
      return;
    }
    if (may_make_operands(thread_)) {
      track_cuts(call_);
      note_making(call_);
    }
    if (has_batches()) track_batches(call_, thread_);
    if (special != Special::None) {
      if (is_look(special)) observe_look(call_);
      if (special == Special::Lift)
        is_for_journal = is_cpu_journaled() && is_finite_constant(call_);
      if (special == Special::Item || special == Special::Detach || special == Special::Lift)
        return;
    }
    is_for_journal = is_cpu_journaled();
    for (std::span rest(call_.results); !rest.empty() && !is_for_journal; rest = rest.subspan(1)) {
      if (is_plainly_finite(call_, rest[0])) continue;
      is_for_journal = scan_results(call_, rest);
      return;
    }
  });
  return is_for_journal;
}

void Observation::write_down(std::span<c10::IValue> arguments, std::span<const WeakView> unheld) {
  if (call_.op.changes_only_view) return;
  observe_safely(call_, [&] { detail::write_down(call_, arguments, unheld); });
}

void Observation::fail(const std::exception& error) {
  if (!is_scanning_ops()) return;
  if (call_.op.written != 0) forget_bounds();  // It may have written a part.
  observe_safely(call_, [&] {
    if (has_batches()) track_batches(call_, thread_);
    record_op_failure(call_, error);
  });
}

}  // namespace torchblame::detail
