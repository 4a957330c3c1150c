#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <cstdint>
#include <limits>
#include <optional>
#include <string_view>

#include "anomaly/op_info.h"

namespace torchblame::detail {

inline constexpr std::int32_t kNoColumn = -1;

struct Operand {
  const at::Tensor* tensor;
  std::int32_t column;  ///< Its index in a list argument.
  std::uint16_t argument;
  Access access;
};

struct Number {
  double value;
  std::uint16_t argument;
};

/// One call of an op, in the same form whether it came boxed or not.
struct Call {
  explicit Call(const OpInfo& info) : op(info) {}

  [[gnu::always_inline]] void add(std::size_t argument, const at::Tensor& tensor,
                                  std::int32_t column = kNoColumn) {
    if (!tensor.defined()) return;
    operands.push_back(
        {&tensor, column, static_cast<std::uint16_t>(argument), op.access(argument)});
  }

  void add(std::size_t argument, double value) {
    numbers.push_back({value, static_cast<std::uint16_t>(argument)});
  }

  void add(std::size_t argument, const c10::Scalar& scalar) {
    if (scalar.isComplex()) {
      add(argument, std::abs(scalar.toComplexDouble()));
    } else if (!scalar.isSymbolic()) {
      add(argument, scalar.toDouble());
    }
  }

  void add_result(const at::Tensor& tensor, std::int32_t column = kNoColumn) {
    if (!tensor.defined()) return;
    for (const Operand& known : results) {
      if (known.tensor->is_same(tensor)) return;
    }
    results.push_back({&tensor, column, 0, Access::Read});
  }

  std::string_view name_of(const Operand& operand) const {
    return op.arguments[operand.argument].name;
  }

  const at::Tensor* tensor(std::string_view name) const {
    for (const Operand& operand : operands) {
      if (name_of(operand) == name) return operand.tensor;
    }
    return nullptr;
  }

  std::optional<double> number(std::string_view name) const {
    for (const Number& number : numbers) {
      if (op.arguments[number.argument].name == name) return number.value;
    }
    return std::nullopt;
  }

  /// Whether the values of `result` can come from `operand`.
  bool feeds(const Operand& operand, const Operand& result) const {
    return operand.access != Access::Overwrite &&
           (!op.per_element || operand.column == kNoColumn || operand.column == result.column);
  }

  const OpInfo& op;
  /// On what the storage of the one operand that is written held before.
  double overwritten_bound = std::numeric_limits<double>::infinity();
  c10::SmallVector<Operand, 8> operands;
  c10::SmallVector<Number, 8> numbers;
  /// The operands that are written, then the new tensors, whose access is `Read`.
  c10::SmallVector<Operand, 4> results;
};

}  // namespace torchblame::detail
