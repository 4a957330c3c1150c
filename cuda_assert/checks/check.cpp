#include "cuda_assert/checks/check.h"

#include <c10/core/GradMode.h>

#include <cstring>

#include "anomaly/alarms/deliver.h"
#include "anomaly/alarms/queued.h"
#include "anomaly/base/thread_state.h"
#include "anomaly/explain/make_report.h"
#include "anomaly/ops/accelerator.h"
#include "anomaly/stacks/native_frames.h"

namespace torchblame {
namespace detail {
namespace {

CheckFailure tally(const Memory& memory) {
  CheckFailure failure;
  std::int64_t index = 0;
  each_element(memory.layout, [&](std::int64_t offset) {
    if (memory.layout.data[offset] == std::byte{0} && failure.count++ == 0) failure.first = index;
    ++index;
    return true;
  });
  return failure;
}

void check_part(const at::Tensor& condition, const CheckRequest& request) {
  if (holds_at_once(condition) || condition.is_meta() || condition.numel() == 0) return;
  auto memory = condition.layout() == c10::kStrided ? memory_of(condition) : std::nullopt;
  if (memory && condition.is_cuda() &&
      accelerator().enqueue_check(describe_check(request, {&condition, 1}, condition.sizes()),
                                  *memory)) {
    return;
  }
  if (condition.is_cuda()) deliver_failed_checks(false);  // A trap may be why the launch failed.
  const at::Tensor values = memory && memory->on_cpu() ? condition : plain_cpu_copy(condition);
  memory = memory_of(values);
  const CheckFailure failure = memory ? tally(*memory) : CheckFailure();  // Fake tensors have none.
  if (failure.count == 0) return;
  CheckInfo check = describe_check(request, {&condition, 1}, values.sizes());
  check.device = c10::kCPU;
  deliver_now(check, failure);
}

}  // namespace

bool holds_at_once(const at::Tensor& condition) {
  if (!condition.is_cpu() || condition.scalar_type() != c10::kBool) return false;
  const auto memory = memory_of(condition);
  return memory && memory->impl == condition.unsafeGetTensorImpl() && memory->region.dense &&
         std::memchr(memory->layout.data, 0, static_cast<std::size_t>(condition.numel())) ==
             nullptr;
}

void fail_range_check(const CheckRequest& request, RangeFacts range) {
  Diagnosis diagnosis = start_diagnosis(ReportKind::Check);
  diagnosis.phase = Phase::Forward;
  Blame traced = *request.traced_line;
  traced.step = diagnosis.blame.step;
  traced.rank = diagnosis.blame.rank;
  diagnosis.blame = std::move(traced);
  diagnosis.evidence.check =
      CheckFacts{.message = std::string(request.message), .range = std::move(range)};
  deliver(make_report(std::move(diagnosis)), Channel::Raise);
}

at::Tensor plain_cpu_copy(const at::Tensor& tensor) {
  const Nested unobserved(thread_state().unobserved_depth);
  const c10::NoGradGuard no_grad;
  if (tensor.is_nested()) return tensor.contiguous().values().cpu();
  return (tensor.layout() == c10::kStrided ? tensor : tensor.to_dense()).cpu().contiguous();
}

void run_check(const at::Tensor& condition, const CheckRequest& request) {
  TORCH_CHECK_TYPE(condition.defined(), "check expects a bool tensor, got an undefined one");
  TORCH_CHECK_TYPE(condition.scalar_type() == c10::kBool, "check expects a bool tensor, got ",
                   facts_of(condition, "", 0).dtype, "; write a comparison, such as x > 0");
  if (memory_of(condition)) {
    check_part(condition, request);
  } else {
    for (const at::Tensor& part : unwrapped(condition)) {
      if (part.scalar_type() == c10::kBool) check_part(part, request);
    }
  }
  deliver_queued(false);
}

}  // namespace detail

void check(const at::Tensor& condition, std::string_view message, OnFail on_fail) {
  detail::use_native_frames();
  detail::run_check(condition, {message, on_fail});
}

}  // namespace torchblame
