#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "anomaly/base/batch.h"
#include "anomaly/ops/op_info.h"
#include "anomaly/stacks/trace.h"
#include "anomaly/tensors/form.h"
#include "anomaly/tensors/tensors.h"
#include "exceptions/report/evidence.h"
#include "torchblame/check.h"

namespace torchblame::detail {

inline constexpr std::size_t kMaxCheckOperands = 8;

/// What the caller of a check asks for.
struct CheckRequest {
  std::string_view message;
  OnFail on_fail = OnFail::Raise;
  /// In compiled code, this is the line that the check was traced from. Otherwise it is null.
  std::shared_ptr<const Blame> traced_line;
};

/// The value of one of a predicate's keywords.
using ScalarValue = std::variant<bool, std::int64_t, double>;
using Keyword = std::pair<std::string, ScalarValue>;

/// A check as the CPU remembers it until its result is in. It holds no tensor.
struct CheckInfo {
  struct Shown {
    std::string name;
    c10::ScalarType type;
  };

  std::string message;
  OnFail on_fail = OnFail::Raise;
  std::shared_ptr<const Blame> traced_line;
  Trace trace;
  Trace forward;       ///< This stack computed the checked values, if they have a node.
  SeenTensor checked;  ///< This is the first of the tensors.
  std::optional<std::int64_t> step;
  c10::DimVector shape;
  c10::Device device = c10::kCPU;
  bool is_captured = false;
  bool demands_finite = false;
  std::vector<Shown> operands;  ///< A report shows the values of these.
  std::vector<Keyword> keywords;
  /// These are set for the test of indices that runs ahead of one of torch's ops.
  const OpInfo* op = nullptr;
  std::optional<IndexLimit> index_limit;
  std::shared_ptr<const Batch> batch;
};

struct CheckFailure {
  std::uint64_t count = 0;
  std::int64_t first = 0;
  std::array<std::uint64_t, kMaxCheckOperands> values{};  ///< The operands had these bits there.
  /// If not 0, this stands for so many failures whose details were lost.
  std::uint64_t dropped = 0;
};

/// A predicate for operands of given dtypes.
struct PredicateProgram {
  std::uint64_t id;  ///< Programs with the same id and the same `types` are the same.
  std::vector<c10::ScalarType> types;
  std::function<std::string()> source;  ///< This is called only if the program must be compiled.
};

}  // namespace torchblame::detail
