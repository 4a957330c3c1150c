#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "exceptions/fields.h"
#include "exceptions/weak_storage.h"

namespace torchblame::detail {

/// A set of the three kinds of non-finite value.
using Kinds = std::uint8_t;
enum NonFinite : Kinds { kNaN = 1, kPosInf = 2, kNegInf = 4 };  // NOLINT(*-use-enum-class): flags
inline constexpr Kinds kInfs = kPosInf | kNegInf;
inline constexpr Kinds kAllKinds = kNaN | kInfs;
inline constexpr std::array<NonFinite, 3> kEachKind{kNaN, kPosInf, kNegInf};

inline Kinds kinds_of(double value) {
  if (std::isfinite(value)) return 0;
  if (std::isnan(value)) return kNaN;
  return value > 0 ? kPosInf : kNegInf;
}

/// What one pass over a tensor's values found.
struct Census {
  static constexpr std::size_t kMaxRows = 8;

  std::int64_t nans = 0;
  std::int64_t pos_infs = 0;
  std::int64_t neg_infs = 0;
  std::optional<double> min;  ///< The range is that of the finite values.
  std::optional<double> max;
  std::vector<std::int64_t> rows;  ///< These are the first rows that are not finite.
  std::int64_t row_count = 0;
  TORCHBLAME_FIELDS(nans, pos_infs, neg_infs, min, max, rows, row_count)

  std::int64_t count(Kinds kinds) const;
  Kinds kinds() const;
};

enum class TensorRole : std::uint8_t { Parameter, Buffer, OptimizerState, BatchEntry };

/// What the program calls a tensor.
struct Name {
  TensorRole role = TensorRole::Parameter;
  std::string path;                ///< An example is "encoder.fc.weight".
  std::optional<std::string> key;  ///< Optimizer state has this key, under the parameter at `path`.
  TORCHBLAME_FIELDS(role, path, key)
};

/// A tensor as numbers and strings, which outlive it and keep nothing alive.
struct TensorFacts {
  std::string argument;  ///< The op's schema calls it this.
  std::string dtype;
  std::string device;
  std::vector<std::int64_t> shape;
  double largest = 0;  ///< The dtype holds nothing larger. It is 0 unless the dtype is floating.
  bool is_complex = false;
  std::optional<Census> census;
  std::optional<double> witness;  ///< The first bad result was computed from this element.
  WeakStorage parameter;          ///< If the tensor is a parameter, `name` is found through this.
  std::optional<Name> name;       ///< It is looked up only when a report is made.
  bool is_number = false;         ///< The tensor wraps a Python number.
  bool overwritten = false;
  TORCHBLAME_FIELDS(argument, dtype, device, shape, largest, is_complex, census, witness, parameter,
                    name, is_number, overwritten)

  std::int64_t numel() const;
};

struct NumberFacts {
  std::string argument;
  double value = 0;
  TORCHBLAME_FIELDS(argument, value)
};

/// One call of an op.
struct OpFacts {
  std::vector<TensorFacts> operands;
  std::vector<NumberFacts> numbers;
  TensorFacts result;
  TORCHBLAME_FIELDS(operands, numbers, result)

  const TensorFacts* operand(std::string_view argument) const;
  /// The value of an argument at the first bad result, be it a tensor or a number.
  std::optional<double> value(std::string_view argument) const;
};

}  // namespace torchblame::detail
