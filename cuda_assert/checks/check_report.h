#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "anomaly/ops/indices.h"
#include "anomaly/stacks/trace.h"
#include "cuda_assert/kernels/kernel_abi.h"
#include "torchblame/check.h"

namespace torchblame::detail {

/// What the caller of a check asks for.
struct CheckRequest {
  std::string_view message;
  OnFail on_fail = OnFail::Raise;
  /// Where compiled code was traced from. Otherwise the line is the live one.
  std::shared_ptr<const Blame> site;
};

/// A check as the host remembers it. Holds no tensor.
struct CheckInfo {
  struct Operand {
    std::string name;
    c10::ScalarType type;
  };

  std::string message;
  OnFail on_fail = OnFail::Raise;
  std::shared_ptr<const Blame> site;
  Trace trace;
  Trace forward;  ///< Of the checked values.
  std::optional<std::int64_t> step;
  c10::DimVector shape;
  c10::Device device = c10::kCPU;
  bool is_captured = false;
  std::vector<Operand> operands;  ///< Those whose values are worth showing.
  std::string scalars;
  const OpInfo* op = nullptr;  ///< With `rule`, for the test ahead of one of torch's ops.
  std::optional<IndexRule> rule;
};

struct CheckFailure {
  std::uint64_t count = 0;
  std::int64_t first = 0;
  std::array<abi::Word, abi::kMaxOperands> values{};
  std::uint64_t dropped = 0;  ///< If not 0, this stands for so many whose details were lost.
};

CheckInfo describe_check(const CheckRequest& request, std::span<const at::Tensor> checked,
                         c10::IntArrayRef shape);

Report explain_check(const CheckInfo& check, const CheckFailure& failure);

/// The same in a few lines, for a process that is aborting. Takes no lock, not even the GIL.
std::string sketch_check(const CheckInfo& check, const CheckFailure& failure);

/// Throws or warns, for a check that was made on the spot.
void deliver_now(const CheckInfo& check, const CheckFailure& failure);

}  // namespace torchblame::detail
