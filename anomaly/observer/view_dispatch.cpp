#include "anomaly/observer/view_dispatch.h"

#include <ATen/Operators.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <type_traits>

#include "anomaly/base/own_errors.h"
#include "anomaly/graph/survey.h"
#include "anomaly/nonfinite/deferred/journal.h"
#include "anomaly/observer/observer.h"

namespace torchblame::detail {
namespace {

[[gnu::noinline, gnu::cold]] void note_view_failure(const OpInfo& op, const at::Tensor& base,
                                                    ThreadState& thread,
                                                    const std::exception& error) {
  Call call(op);
  call.add(0, base);
  Observation(call, thread).fail(error);
}

// With no views, the op has pointed `base` at a storage.
[[gnu::hot, gnu::noinline, gnu::flatten]] void log_views(
    const OpInfo& op, const at::Tensor& base, std::optional<std::span<const at::Tensor>> views,
    const ThreadState& thread) {
  try {
    if (!views) return log_source(op, base, Act::Adopts);
    Call call(op);
    call.add(0, base);
    for (const at::Tensor& view : *views) {
      // The rows of a large table would crowd out all else, so one stands for those that follow it.
      const bool is_like_last =
          !call.results.empty() && thread.surveying != Surveying::Ops &&
          sizes_and_strides_of(*view.unsafeGetTensorImpl()).sizes_arrayref() ==
              sizes_and_strides_of(*call.results.back().tensor->unsafeGetTensorImpl())
                  .sizes_arrayref();
      if (!is_like_last) call.add_result(view);
    }
    log_and_survey(call, thread,
                   {.act = Act::Views, .has_more_views = call.results.size() < views->size()});
    if (thread.is_journal_too_long) [[unlikely]]
      end_long_journal();
  } catch (const std::exception& error) {
    announce_own_error(op.name, error.what());
  }
}

template <class Signature>
class ViewKernel;

template <class Result, class Base, class... Args>
class ViewKernel<Result(Base, Args...)> final : public c10::OperatorKernel {
 public:
  using Redispatch = Result (*)(c10::DispatchKeySet, Base, Args...);
  ViewKernel(const OpInfo& op, Redispatch redispatch) : op_(op), redispatch_(redispatch) {}

  Result operator()(c10::DispatchKeySet keys, Base base, Args... args) {
    ThreadState* thread = is_scanning_ops() ? observing_thread() : nullptr;
    if (thread == nullptr || !may_make_operands(*thread) ||
        (base.is_cuda() && is_on_engine_thread()))
      return redispatch_(keys & kBelowObserver, base, std::forward<Args>(args)...);
    try {
      const Nested inside(thread->unobserved_depth);
      Result result = redispatch_(keys & kBelowObserver, base, std::forward<Args>(args)...);
      if constexpr (std::is_reference_v<Result>) {
        log_views(op_, result, std::nullopt, *thread);
      } else if constexpr (std::is_same_v<Result, at::Tensor>) {
        log_views(op_, base, std::span(&result, 1), *thread);
      } else {
        log_views(op_, base, result, *thread);
      }
      return result;
    } catch (const std::exception& error) {
      if constexpr (!std::is_reference_v<Result>) note_view_failure(op_, base, *thread, error);
      throw;
    }
  }

 private:
  const OpInfo& op_;
  Redispatch redispatch_;
};

// The other views are made of these. Loading a tensor goes through the last.
using ViewOps =
    OpList<ViewKernel, at::_ops::view, at::_ops::_unsafe_view, at::_ops::_reshape_alias,
           at::_ops::squeeze, at::_ops::squeeze_dim, at::_ops::squeeze_dims, at::_ops::unsqueeze,
           at::_ops::permute, at::_ops::transpose_int, at::_ops::select_int, at::_ops::slice_Tensor,
           at::_ops::expand, at::_ops::split_Tensor, at::_ops::split_with_sizes,
           at::_ops::unsafe_split_Tensor, at::_ops::unbind_int, at::_ops::unfold,
           at::_ops::diagonal, at::_ops::set__source_Storage_storage_offset>;

}  // namespace

bool is_recorded_view(const c10::OperatorName& name) {
  static const auto& names = *new auto(ViewOps::names());
  return std::ranges::count(names, name) > 0;
}

std::optional<c10::KernelFunction> view_kernel(const c10::OperatorName& name, const OpInfo& op) {
  return ViewOps::kernel(name, op);
}

}  // namespace torchblame::detail
