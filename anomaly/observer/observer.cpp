#include "anomaly/observer/observer.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <span>
#include <utility>

#include "anomaly/base/own_errors.h"
#include "anomaly/graph/survey.h"
#include "anomaly/nonfinite/collectives.h"
#include "anomaly/nonfinite/deferred/deferral.h"
#include "anomaly/nonfinite/deferred/inbox.h"
#include "anomaly/nonfinite/deferred/journal.h"
#include "anomaly/nonfinite/deferred/judge.h"
#include "anomaly/nonfinite/deferred/rerun.h"
#include "anomaly/nonfinite/marks.h"
#include "anomaly/observer/op_failure.h"
#include "anomaly/observer/results.h"
#include "anomaly/ops/accelerator.h"
#include "anomaly/ops/bounds.h"
#include "anomaly/record/batches.h"
#include "anomaly/record/lines.h"
#include "anomaly/record/log.h"
#include "anomaly/record/node_trace.h"
#include "anomaly/record/process_growth.h"
#include "anomaly/record/second_run.h"
#include "anomaly/record/storage_lines.h"
#include "anomaly/record/tensor_writer.h"
#include "anomaly/record/writes.h"
#include "anomaly/tensors/tensors.h"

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
  if (thread_state().second_run != nullptr) return;
  if (call.op.special == Special::Collective) {
    mark_sent_values(call);
    note_collective(call);
  }
  if (call.op.special == Special::Renorm) note_renormed(*call.operands[0].tensor);
  if (call.op.is_seeded || call.op.has(kAssertsFinite) || call.op.is(Special::Collective))
    prepare_entry(call);
  if (call.op.takes_indices() && call.reads_device()) accelerator().check_indices(call);
}

[[gnu::noinline, gnu::cold]] void stop_before_harm(const Call& call, SecondRun& second) {
  if (call.op.is(Special::Collective)) second.refuse(SecondRunEnd::Communicates);
  if (call.op.custom) second.refuse(SecondRunEnd::CallsOtherCode);
  // These kernels take no generator.
  if (call.number("dropout_p") && draws(call)) second.refuse(SecondRunEnd::Draws);
  for (const Operand& operand : call.operands) {
    if (operand.access != Access::Read && second.must_not_write(*operand.tensor))
      second.refuse(SecondRunEnd::Overwrites);
  }
  const Nested unobserved(thread_state().unobserved_depth);
  if (call.reads_device() && !would_device_accept(call)) second.refuse(SecondRunEnd::Failed);
}

[[gnu::noinline, gnu::cold]] void run_before_write(const Call& call, ThreadState& thread) {
  const auto is_weight = [](const Operand& each) {
    return each.access != Access::Read && is_parameter(base_of(*each.tensor));
  };
  const bool is_in_step = thread.is_updating && thread.backward_depth == 0;
  if (is_in_step ? call.op.written != 0 : std::ranges::any_of(call.operands, is_weight))
    frontend().run_inside_op(std::exchange(thread.before_next_write, nullptr));
}

// A collective fills its first argument, although its schema does not say so.
[[gnu::noinline, gnu::cold]] void take_target_as_results(Call& call) {
  call.results.clear();
  for (Operand& operand : call.operands) {
    if (operand.argument != 0) continue;
    operand.access = call.op.has(kSendsTarget) ? Access::Update : Access::Overwrite;
    call.results.push_back(operand);
  }
}

// The bytes of a small tensor from a list are kept, as it is mostly freed before a recomputation.
[[gnu::noinline, gnu::cold]] bool is_finite_constant(const Call& call) {
  const c10::StorageImpl* storage = plain_storage_of(*call.operands[0].tensor);
  return storage != nullptr && storage->resizable() && storage->nbytes() <= kMaxConstantBytes &&
         is_plainly_finite(call, call.operands[0]);
}

// The journal has no use for an op that changes no value.
bool is_left_to_journal(const Call& call) {
  const OpInfo& op = call.op;
  if (op.is(Special::Item) || op.is(Special::Detach) || op.changes_only_view) return false;
  if (op.is(Special::Lift)) return is_cpu_journaled() && is_finite_constant(call);
  if (op.is(Special::Collective)) return is_cpu_journaled() || call.reads_device();
  return is_cpu_journaled() || std::ranges::any_of(call.results, [](const Operand& each) {
           return each.tensor->is_cuda();
         });
}

// Outside a survey, `detach` and `item` matter only where they cut a graph.
bool is_worth_logging(const Call& call) {
  if (call.op.special == Special::None) [[likely]]
    return !call.results.empty();
  if (call.op.is(Special::Detach) || call.op.is(Special::Item))
    return call.operands[0].tensor->requires_grad();
  return !call.results.empty() && !call.op.is(Special::Collective);
}

[[gnu::noinline, gnu::cold]] Rounding rounding_of_cast(const at::Tensor& source) {
  constexpr std::int64_t kMaxTestedCast = 65536;
  constexpr double kSmallestHalf = 0x1p-25;
  const auto memory = memory_of(source);
  if (!memory || !memory->on_cpu() || memory->impl->numel() > kMaxTestedCast ||
      !memory->region.dense)
    return Rounding::Unknown;
  const auto test = [&](const auto* values) {
    bool has_tiny = false;
    for (const auto value : std::span(values, memory->impl->numel()))
      has_tiny |= value != 0 && std::abs(value) <= kSmallestHalf;
    return has_tiny ? Rounding::ToZero : Rounding::None;
  };
  const void* data = memory->layout.data;
  if (memory->type == c10::kFloat) return test(static_cast<const float*>(data));
  return memory->type == c10::kDouble ? test(static_cast<const double*>(data)) : Rounding::Unknown;
}

[[gnu::noinline]] bool subtracts_from_one(const Call& call) {
  const at::Tensor* other = call.tensor("other");
  const bool is_number = other != nullptr && other->unsafeGetTensorImpl()->is_wrapped_number();
  return (is_number ? first_value_of(*other) : call.number("other")) == 1.0 &&
         call.number("alpha") == 1.0;
}

Rounding rounding_of(const Call& call) {
  if (call.op.is(Math::SubtractFrom) && subtracts_from_one(call)) return Rounding::FromOne;
  const bool is_copy = call.op.is(Family::Copy);
  if ((!is_copy && !call.op.has(kUnderflows)) || call.results.empty()) return Rounding::Unknown;
  const at::Tensor& source = *call.operands[is_copy ? call.operands.size() - 1 : 0].tensor;
  // A mask of -inf gives an exact 0.
  if (!is_copy) return may_be_marked(storage_of(source)) ? Rounding::None : Rounding::ToZero;
  const bool narrows =
      call.results[0].tensor->scalar_type() == c10::kHalf && source.scalar_type() != c10::kHalf;
  return narrows ? rounding_of_cast(source) : Rounding::None;
}

Logging logging_of_forward(const Call& call) {
  return {call.op.is(Special::Detach) ? Act::Views : Act::Makes, rounding_of(call)};
}

// To describe the compiler's tensors runs its Python, which would lose the exception in flight.
bool is_fake(const Operand& operand) {
  const c10::StorageImpl* storage = storage_of(*operand.tensor);
  return operand.tensor->key_set().has(c10::DispatchKey::Python) && storage != nullptr &&
         storage->device_type() == c10::kMeta;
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

// A loop that only infers or loads has no step, but it has no graph either.
[[gnu::noinline, gnu::cold]] void look_for_growth_after(const Call& call) {
  if (!call.results.empty() && !is_parameter(*call.results[0].tensor))
    look_for_growth(NodeTrace::are_all_freed() ? Lull::BetweenSteps : Lull::WithinStep);
}

[[gnu::noinline]] void count_line_of(Call& call, const ThreadState& thread) {
  if (thread.second_run == nullptr)
    count_line(whole_stack_of(call), &call.op, call.op.is(Special::Item));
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
  if (thread_.second_run != nullptr) [[unlikely]]
    stop_before_harm(call_, *thread_.second_run);
}

// The op that is about to run may want the space of storages that have just died.
void Observation::sweep_before_op() {
  --thread_.ops_near_large_tensor;
  sweep_pins(2 * SweepSchedule::kFewest);
  release_dead_storages(2 * SweepSchedule::kFewest);
}

void Observation::count_new_bytes(bool is_forward) {
  constexpr int kOpsNearLargeTensor = 64;
  if (call_.results.empty() || call_.results[0].access == Access::Update) return;
  const c10::StorageImpl* storage = plain_storage_of(*call_.results[0].tensor);
  if (storage == nullptr) {
    if (call_.keys.has_any(c10::sparse_ks | c10::sparse_csr_ks)) carry_causes_over(call_);
    return;
  }
  thread_.unswept_bytes += storage->nbytes();
  if (thread_.unswept_bytes < SweepSchedule::kPeriod) return;
  sweep_after_op(thread_);
  if (thread_.recorded != nullptr && is_forward) look_for_growth_after(call_);
  if (is_forward && storage->nbytes() >= SweepSchedule::kPeriod)
    thread_.ops_near_large_tensor = kOpsNearLargeTensor;
}

// All that is done for an op that has run. `log` returns false if the results are not to be
// scanned.
template <class Log>
[[gnu::always_inline]] inline void Observation::observe(Log log) {
  observe_safely(call_, [&] {
    if (deferred_work.load(std::memory_order_relaxed) != nullptr) run_deferred_work();
    if (thread_.has_unfinished_trace) [[unlikely]]
      call_.stack = finish_node_trace(has_node(call_));
    if (!is_scanning_ops()) return;
    const Special special = call_.op.special;
    if (thread_.surveying >= Surveying::Weights && call_.op.written != 0) [[unlikely]]
      survey_writes(call_);
    if (has_batches() && special != Special::Collective) track_batches(call_, thread_);
    const auto forget_op = c10::make_scope_exit([&] { thread_.observed_op = 0; });
    const bool is_forward = may_make_operands(thread_);
    if (thread_.counts_lines && is_forward) [[unlikely]]
      count_line_of(call_, thread_);
    const bool is_scanned = log(is_forward);
    if (thread_.is_journal_too_long) [[unlikely]]
      end_long_journal();
    if (special != Special::None) {
      if (is_look(special)) observe_look(call_);
      if (special == Special::Lift && thread_.recorded != nullptr && is_forward)
        look_for_growth_after(call_);
      if (special == Special::Item || special == Special::Detach || special == Special::Lift ||
          special == Special::Collective)
        return;
    }
    count_new_bytes(is_forward);
    for (std::span rest(call_.results); is_scanned && !rest.empty(); rest = rest.subspan(1)) {
      if (!is_plainly_finite(call_, rest[0])) return scan_results(call_, rest);
    }
  });
}

[[gnu::hot, gnu::flatten]] void Observation::finish() {
  observe([&](bool is_forward) {
    if (is_forward && is_worth_logging(call_))
      thread_.observed_op = log_op(call_, logging_of_forward(call_)).tick;
    return true;
  });
}

// Nothing is put off in a second run, as the judge may be waiting for it.
bool Observation::log_in_second_run(const Arguments& arguments) {
  if (thread_.second_run->is_outer_node(torch::autograd::get_current_node()) &&
      is_worth_logging(call_)) {
    Logging logging = logging_of_forward(call_);
    logging.is_surveyed = thread_.surveying == Surveying::Ops;
    const OpRecord& record = log_op_in_full(call_, logging, arguments.records, thread_);
    thread_.observed_op = record.tick;
    if (logging.is_surveyed) survey_op(record);
  }
  if (call_.touches_device() && is_left_to_journal(call_)) judge_at_once(call_, arguments);
  return true;
}

[[gnu::hot, gnu::flatten]] void Observation::finish(const Arguments& arguments,
                                                    std::span<const WeakView> unheld) {
  observe([&](bool is_forward) {
    if (thread_.second_run != nullptr) [[unlikely]]
      return log_in_second_run(arguments);
    const bool is_collective = call_.op.is(Special::Collective);
    if (is_collective) take_target_as_results(call_);
    if (is_forward && call_.touches_device()) is_forward = !is_on_engine_thread();
    const Deferral deferral =
        is_left_to_journal(call_) ? deferral_of(call_, arguments, thread_) : Deferral::None;
    if (deferral == Deferral::AsEntry) whole_stack_of(call_);
    Logging logging = is_forward ? logging_of_forward(call_) : Logging{.is_forward = false};
    logging.is_deferred = deferral == Deferral::InLog;
    logging.is_surveyed = is_forward && !is_collective && thread_.surveying == Surveying::Ops;
    if (logging.is_deferred || logging.is_surveyed) {
      const OpRecord& record = log_op_in_full(call_, logging, arguments.records, thread_);
      thread_.observed_op = record.tick;
      if (logging.is_deferred) open_journal();
      if (logging.is_surveyed) survey_op(record);
    } else if (is_forward && is_worth_logging(call_)) {
      thread_.observed_op = log_op(call_, logging).tick;
    }
    if (deferral == Deferral::AsEntry) add_entry(call_, arguments, unheld);
    return !is_cpu_journaled();
  });
}

void Observation::fail(const std::exception& error) {
  if (!is_scanning_ops() || std::ranges::any_of(call_.operands, is_fake)) return;
  if (call_.op.written != 0) forget_bounds();  // The op may have written a part.
  observe_safely(call_, [&] {
    if (has_batches()) track_batches(call_, thread_);
    if (thread_.counts_lines && may_make_operands(thread_)) count_line_of(call_, thread_);
    record_op_failure(call_, error);
  });
}

}  // namespace torchblame::detail
