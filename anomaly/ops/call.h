#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string_view>

#include "anomaly/ops/op_info.h"
#include "anomaly/stacks/trace.h"

namespace torchblame::detail {

inline constexpr std::int32_t kNoColumn = -1;

inline c10::StreamId current_stream_id(c10::Device device) {
  return device.is_cuda() ? c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(device).id() : 0;
}

struct Operand {
  const at::Tensor* tensor;
  std::int32_t column;  ///< Its index in a list argument.
  std::uint16_t argument;
  Access access;
};

using Selection = c10::SmallVector<const Operand*, 8>;

struct Number {
  double value() const {
    if (scalar == nullptr) return plain;
    return scalar->isComplex() ? std::abs(scalar->toComplexDouble()) : scalar->toDouble();
  }

  const c10::Scalar* scalar;  ///< Most are never looked at, so they are converted late.
  double plain;
  std::uint16_t argument;
};

struct CompiledCall;

/// One call of an op, in the same form whether it came boxed or not.
struct Call {
  explicit Call(const OpInfo& info) : op(info) {}

  void add(std::size_t argument, const at::Tensor& tensor, std::int32_t column = kNoColumn) {
    if (!tensor.defined()) return;
    keys = keys | tensor.key_set();
    operands.push_back(
        {&tensor, column, static_cast<std::uint16_t>(argument), op.access(argument)});
  }

  void add(std::size_t argument, double value) {
    numbers.push_back({nullptr, value, static_cast<std::uint16_t>(argument)});
  }

  void add(std::size_t argument, const c10::Scalar& scalar) {
    if (!scalar.isSymbolic()) numbers.push_back({&scalar, 0, static_cast<std::uint16_t>(argument)});
  }

  /// Lists of numbers are mostly shapes, and are kept only where a report needs them.
  void add(std::size_t argument, c10::IntArrayRef list) {
    if (op.family != Family::Ctc) return;
    for (const std::int64_t each : list) add(argument, static_cast<double>(each));
  }

  void add(const std::optional<at::Generator>& given) {
    if (given && given->defined()) generator = given->unsafeGetGeneratorImpl();
  }

  void add_result(const at::Tensor& tensor, std::int32_t column = kNoColumn) {
    if (!tensor.defined()) return;
    const auto is_same = [&](const Operand& known) { return known.tensor->is_same(tensor); };
    if (op.written != 0 && std::ranges::any_of(results, is_same)) return;
    keys = keys | tensor.key_set();
    results.push_back({&tensor, column, 0, Access::Read});
  }

  void add_result(const c10::Scalar& number) {
    if (!number.isSymbolic()) item = Number{&number, 0, 0}.value();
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
      if (op.arguments[number.argument].name == name) return number.value();
    }
    return std::nullopt;
  }

  bool touches_device() const { return keys.has_backend(c10::BackendComponent::CUDABit); }
  bool reads_device() const {
    return std::ranges::any_of(operands,
                               [](const Operand& each) { return each.tensor->is_cuda(); });
  }

  /// The stream on which the op was queued, and 0 for one on the CPU.
  c10::StreamId stream() const {
    if (!touches_device()) return 0;
    for (const auto tensors :
         {std::span<const Operand>(results), std::span<const Operand>(operands)}) {
      for (const Operand& each : tensors) {
        if (each.tensor->is_cuda()) return current_stream_id(each.tensor->device());
      }
    }
    return 0;
  }

  /// The operands that the values of `result` can come from, or all if it is null.
  Selection feeding(const Operand* result) const {
    Selection found;
    const bool own_column_only = result != nullptr && op.has(kColumns);
    for (auto rest = std::span(operands); !rest.empty();) {
      // A search, since an optimizer's lists are as long as the model has parameters.
      const auto end = std::ranges::upper_bound(rest, rest[0].argument, {}, &Operand::argument);
      std::ranges::subrange chosen(rest.begin(), end);
      if (own_column_only && rest[0].column != kNoColumn) {
        chosen = std::ranges::equal_range(chosen, result->column, {}, &Operand::column);
      }
      for (const Operand& operand : chosen) {
        if (result == nullptr || operand.access != Access::Overwrite) found.push_back(&operand);
      }
      rest = {end, rest.end()};
    }
    return found;
  }

  const OpInfo& op;
  c10::DispatchKeySet keys;  ///< These are those of all its tensors together.
  Trace stack;               ///< The whole stack is kept here by the first that needs it.
  /// No value in the storage of the one written operand was larger than this before the op ran.
  double overwritten_bound = std::numeric_limits<double>::infinity();
  double item = 0;  ///< An op that turns a tensor into a number has returned this.
  c10::GeneratorImpl* generator = nullptr;  ///< The program has passed this one.
  const CompiledCall* compiled = nullptr;   ///< The op stands for a graph that can be run again.
  c10::SmallVector<Operand, 8> operands;    ///< By argument, then by column.
  c10::SmallVector<Number, 8> numbers;
  /// The operands that are written, then the new tensors, whose access is `Read`.
  c10::SmallVector<Operand, 4> results;
};

}  // namespace torchblame::detail
