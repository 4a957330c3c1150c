#pragma once

#include <ATen/core/boxing/KernelFunction.h>
#include <ATen/core/operator_name.h>

#include <memory>
#include <optional>
#include <vector>

#include "anomaly/ops/op_info.h"

namespace torchblame::detail {

inline constexpr c10::DispatchKeySet kBelowObserver(c10::DispatchKeySet::FULL_AFTER,
                                                    c10::DispatchKey::BackendSelect);

/// Ops that each get a `Kernel` of their own C++ signature.
template <template <class> class Kernel, class... Ops>
struct OpList {
  static std::vector<c10::OperatorName> names() { return {{Ops::name, Ops::overload_name}...}; }

  static std::optional<c10::KernelFunction> kernel(const c10::OperatorName& name,
                                                   const OpInfo& op) {
    std::optional<c10::KernelFunction> kernel;
    const auto matches = [&]<class Op>() {
      if (name.name != Op::name || name.overload_name != Op::overload_name) return false;
      using Own = Kernel<typename Op::schema>;
      kernel = c10::KernelFunction::makeFromUnboxedFunctor<false, Own>(
          std::make_unique<Own>(op, &Op::redispatch));
      return true;
    };
    (matches.template operator()<Ops>() || ...);
    return kernel;
  }
};

}  // namespace torchblame::detail
