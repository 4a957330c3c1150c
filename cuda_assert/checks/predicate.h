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
  /// Its `types` are those of the tensors, followed by their common one.
  PredicateProgram program_for(std::span<const at::Tensor> tensors) const;

  PredicateSource source_;
  std::uint64_t id_;
};

}  // namespace torchblame::detail
