#pragma once

#include <span>
#include <string>
#include <vector>

#include "cuda_assert/checks/check_report.h"
#include "cuda_assert/checks/predicate_source.h"

namespace torchblame::detail {

/// An elementwise test in C++, compiled at first use for each device and set of dtypes.
class Predicate {
 public:
  Predicate(std::string source, std::vector<Keyword> defaults);

  void operator()(std::span<const at::Tensor> tensors, std::span<const Keyword> keywords,
                  const CheckRequest& request) const;

 private:
  void run(std::span<const at::Tensor> tensors, c10::IntArrayRef shape,
           const std::vector<Keyword>& keywords, const CheckRequest& request) const;
  /// The kernel for a device, or the function for the host if `device` is null.
  void* compiled(std::span<const at::Tensor> tensors, const class Device* device,
                 bool may_load) const;

  PredicateSource source_;
  std::uint64_t id_;
};

}  // namespace torchblame::detail
