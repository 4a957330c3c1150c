#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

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

/// "NaN", "+inf", "NaN and -inf".
std::string kinds_text(Kinds kinds);

/// What one pass over a tensor's values found.
struct Census {
  static constexpr std::size_t kMaxRows = 8;

  std::int64_t nans = 0;
  std::int64_t pos_infs = 0;
  std::int64_t neg_infs = 0;
  std::optional<double> min;  ///< Of the finite values.
  std::optional<double> max;
  std::vector<std::int64_t> rows;  ///< The first indices of dimension 0 that are not finite.
  std::int64_t row_count = 0;

  std::int64_t count(Kinds kinds) const;
  Kinds kinds() const;
};

/// A tensor as numbers and strings, which outlive it and keep nothing alive.
struct TensorFacts {
  std::string name;
  std::string dtype;
  std::string device;
  std::vector<std::int64_t> shape;
  double largest = 0;  ///< Of the dtype; 0 if it is not a floating-point type.
  std::optional<Census> census;
  std::optional<double> witness;  ///< The element that the first bad result was computed from.
  WeakStorage parameter;   ///< If the tensor is a parameter, its name is found later through this.
  bool is_number = false;  ///< A Python number that torch wrapped.
  bool overwritten = false;

  std::int64_t numel() const;
};

struct NumberFacts {
  std::string name;
  double value;
};

/// One call of an op.
struct OpFacts {
  std::vector<TensorFacts> operands;
  std::vector<NumberFacts> numbers;
  TensorFacts result;

  const TensorFacts* operand(std::string_view name) const;
  /// The value of an argument at the first bad result, be it a tensor or a number.
  std::optional<double> value(std::string_view name) const;
};

/// "float16[8, 512]".
std::string type_text(const TensorFacts& tensor);

/// "float16[8, 512] cpu, all finite, -9.1 .. 13.4".
std::string tensor_text(const TensorFacts& tensor);

/// "12 of 4096 values became +inf, all in row 5", for `verb` "became".
std::string damage_text(const TensorFacts& tensor, Kinds kinds, std::string_view verb);

}  // namespace torchblame::detail
