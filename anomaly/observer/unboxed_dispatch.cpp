// Boxing costs more than a small op, and takes the GIL for a tensor that Python owns. The common
// ops therefore get kernels with their own C++ signature.

#include "anomaly/observer/unboxed_dispatch.h"

#include <ATen/Operators.h>

#include <array>
#include <string_view>
#include <tuple>
#include <type_traits>

#include "anomaly/observer/observer.h"
#include "anomaly/observer/op_list.h"

namespace torchblame::detail {
namespace {

template <class T>
void add_argument(Call& call, std::size_t index, const T& value) {
  std::int32_t column = 0;
  if constexpr (std::is_same_v<T, at::Tensor> || std::is_same_v<T, c10::Scalar>) {
    call.add(index, value);
  } else if constexpr (std::is_arithmetic_v<T>) {
    call.add(index, static_cast<double>(value));
  } else if constexpr (std::is_same_v<T, c10::SymInt>) {
    if (!value.is_heap_allocated()) call.add(index, static_cast<double>(value.as_int_unchecked()));
  } else if constexpr (std::is_same_v<T, std::optional<at::Tensor>> ||
                       std::is_same_v<T, std::optional<c10::Scalar>>) {
    if (value) call.add(index, *value);
  } else if constexpr (std::is_same_v<T, std::optional<at::Generator>>) {
    call.add(value);
  } else if constexpr (std::is_same_v<T, at::TensorList> || std::is_same_v<T, at::ITensorListRef>) {
    for (const at::Tensor& tensor : value) call.add(index, tensor, column++);
  } else if constexpr (std::is_same_v<T, c10::List<std::optional<at::Tensor>>>) {
    for (auto element = value.begin(); element != value.end(); ++element, ++column) {
      const c10::IValue& boxed = (*element).get();
      if (boxed.isTensor()) call.add(index, boxed.toTensor(), column);
    }
  }
}

template <class T>
void add_results(Call& call, const T& value) {
  if constexpr (std::is_same_v<T, at::Tensor> || std::is_same_v<T, c10::Scalar>) {
    call.add_result(value);
  } else {
    const auto add = [&](const auto& part) {
      if constexpr (std::is_same_v<decltype(part), const at::Tensor&>) call.add_result(part);
    };
    std::apply([&](const auto&... parts) { (add(parts), ...); }, value);
  }
}

template <class... Args>
[[gnu::noinline]] void finish_with(Observation& observation, const Args&... args) {
  Arguments arguments;
  std::size_t position = 0;
  (arguments.add(position++, args), ...);
  observation.finish(arguments);
}

// One instantiation serves all ops of a signature.
template <class Signature>
class UnboxedKernel;

template <class Result, class... Args>
class UnboxedKernel<Result(Args...)> final : public c10::OperatorKernel {
 public:
  using Redispatch = Result (*)(c10::DispatchKeySet, Args...);
  UnboxedKernel(const OpInfo& op, Redispatch redispatch) : op_(op), redispatch_(redispatch) {}

  Result operator()(c10::DispatchKeySet keys, Args... args) {
    if (is_op_gate_open()) return observe(keys, std::forward<Args>(args)...);
    return redispatch_(keys & kBelowObserver, std::forward<Args>(args)...);
  }

 private:
  // Apart, so that the idle kernel is one test and a jump.
  [[gnu::noinline, gnu::flatten]] Result observe(c10::DispatchKeySet keys, Args... args) {
    ThreadState* thread = observing_thread();
    if (thread == nullptr) return redispatch_(keys & kBelowObserver, std::forward<Args>(args)...);
    Call call(op_);
    std::size_t index = 0;
    (add_argument(call, index++, args), ...);
    Observation observation(call, *thread);
    try {
      Result result = redispatch_(keys & kBelowObserver, args...);
      add_results(call, result);
      if (observation.needs_arguments()) {
        finish_with(observation, args...);
      } else {
        observation.finish();
      }
      return result;
    } catch (const std::exception& error) {
      observation.fail(error);
      throw;
    }
  }

  const OpInfo& op_;
  Redispatch redispatch_;
};

// Being listed here makes an op cheaper to observe, and changes nothing else. An op that draws from
// a generator must stay boxed, so that a second run can give it another.
namespace ops = at::_ops;
using CommonOps = OpList<
    UnboxedKernel, ops::add_Tensor, ops::add__Tensor, ops::add_Scalar, ops::add__Scalar,
    ops::add_out, ops::sub_Tensor, ops::sub__Tensor, ops::sub_Scalar, ops::rsub_Scalar,
    ops::rsub_Tensor, ops::mul_Tensor, ops::mul__Tensor, ops::mul_Scalar, ops::mul__Scalar,
    ops::mul_out, ops::div_Tensor, ops::div__Tensor, ops::div_Scalar, ops::div__Scalar, ops::neg,
    ops::abs, ops::sgn, ops::exp, ops::log, ops::log1p, ops::sqrt, ops::sqrt_, ops::rsqrt,
    ops::reciprocal, ops::sin, ops::cos, ops::erf, ops::pow_Tensor_Scalar, ops::pow_Tensor_Tensor,
    ops::pow_Scalar, ops::maximum, ops::minimum, ops::clamp, ops::clamp_, ops::clamp_min,
    ops::addcmul, ops::addcmul_, ops::addcdiv_, ops::lerp__Scalar, ops::where_self,
    ops::masked_fill_Scalar, ops::masked_fill__Scalar, ops::tanh, ops::tanh_, ops::tanh_backward,
    ops::sigmoid, ops::sigmoid_, ops::sigmoid_backward, ops::relu, ops::relu_,
    ops::threshold_backward, ops::gelu, ops::gelu_backward, ops::silu, ops::silu_,
    ops::silu_backward, ops::leaky_relu, ops::leaky_relu_backward, ops::hardtanh,
    ops::hardtanh_backward, ops::_softmax, ops::_safe_softmax, ops::_softmax_backward_data,
    ops::_log_softmax, ops::_log_softmax_backward_data, ops::mm, ops::bmm, ops::addmm, ops::baddbmm,
    ops::convolution, ops::convolution_backward, ops::native_layer_norm,
    ops::native_layer_norm_backward, ops::native_batch_norm, ops::native_batch_norm_backward,
    ops::native_group_norm, ops::native_group_norm_backward, ops::max_pool2d_with_indices,
    ops::max_pool2d_with_indices_backward, ops::embedding, ops::embedding_dense_backward,
    ops::_scaled_dot_product_flash_attention_for_cpu,
    ops::_scaled_dot_product_flash_attention_for_cpu_backward,
    ops::_scaled_dot_product_efficient_attention, ops::_scaled_dot_product_flash_attention,
    ops::native_dropout_backward, ops::nll_loss_forward, ops::nll_loss_backward, ops::mse_loss,
    ops::mse_loss_backward, ops::sum, ops::sum_dim_IntList, ops::mean, ops::mean_dim, ops::max,
    ops::max_dim, ops::min, ops::amax, ops::argmax, ops::cumsum, ops::any, ops::all, ops::topk,
    ops::linalg_vector_norm, ops::eq_Scalar, ops::eq_Tensor, ops::ne_Scalar, ops::ne_Tensor,
    ops::lt_Scalar, ops::lt_Tensor, ops::le_Scalar, ops::le_Tensor, ops::gt_Scalar, ops::gt_Tensor,
    ops::ge_Scalar, ops::ge_Tensor, ops::bitwise_not, ops::bitwise_and_Tensor,
    ops::bitwise_or_Tensor, ops::logical_not, ops::isnan, ops::copy_, ops::clone, ops::cat,
    ops::stack, ops::fill__Scalar, ops::zero_, ops::index_Tensor, ops::index_put_,
    ops::_index_put_impl_, ops::index_select, ops::gather, ops::tril, ops::triu, ops::repeat,
    ops::constant_pad_nd, ops::slice_backward, ops::select_backward, ops::detach, ops::lift_fresh,
    ops::_local_scalar_dense>;

}  // namespace

std::optional<c10::KernelFunction> unboxed_kernel(const c10::OperatorName& name, const OpInfo& op) {
  return CommonOps::kernel(name, op);
}

std::vector<c10::OperatorName> unboxed_ops() {
  return CommonOps::names();
}

}  // namespace torchblame::detail
