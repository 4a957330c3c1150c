#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "exceptions/report/fields.h"
#include "exceptions/report/op_family.h"
#include "exceptions/report/weak_storage.h"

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

/// The rows of a tensor that hold any of some kinds.
struct Rows {
  static constexpr std::size_t kMaxListed = 8;

  Kinds kinds = 0;
  std::vector<std::int64_t> first;
  std::int64_t count = 0;
  std::optional<std::int64_t> column;  ///< All of the values have this index in the last dimension.
  TORCHBLAME_FIELDS(kinds, first, count, column)
};

/// What one pass over a tensor's values found.
struct Census {
  std::int64_t nans = 0;
  std::int64_t pos_infs = 0;
  std::int64_t neg_infs = 0;
  std::optional<double> min;  ///< The range is that of the finite values.
  std::optional<double> max;
  /// The list has an entry for each kind that is there, and one for any Inf.
  std::vector<Rows> rows;
  TORCHBLAME_FIELDS(nans, pos_infs, neg_infs, min, max, rows)

  std::int64_t count(Kinds kinds) const;
  Kinds kinds() const;
  const Rows* rows_with(Kinds kinds) const;
};

enum class TensorRole : std::uint8_t {
  Parameter,
  Buffer,
  OptimizerState,
  BatchEntry,
  Attribute,  ///< A module holds it, but as neither a parameter nor a buffer.
  Variable,   ///< The failing line calls it so.
};

/// What the program calls a tensor.
struct Name {
  TensorRole role = TensorRole::Parameter;
  std::string path;                ///< An example is "encoder.fc.weight".
  std::optional<std::string> key;  ///< Optimizer state has this key, under the parameter at `path`.
  bool is_in_checkpoints = true;
  TORCHBLAME_FIELDS(role, path, key, is_in_checkpoints)
};

/// How a tensor lies in the one that owns its memory.
enum class Viewing : std::uint8_t { Whole, Transposed, Otherwise };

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
  WeakStorage storage;            ///< `name` is found through this.
  bool is_parameter = false;
  std::optional<Name> name;  ///< The name is looked up only when a report is made.
  bool is_number = false;    ///< The tensor wraps a Python number.
  bool overwritten = false;
  bool is_inference = false;
  Viewing viewing = Viewing::Whole;
  TORCHBLAME_FIELDS(argument, dtype, device, shape, largest, is_complex, census, witness, storage,
                    is_parameter, name, is_number, overwritten, is_inference, viewing)

  std::int64_t numel() const;
};

struct NumberFacts {
  std::string argument;
  double value = 0;
  TORCHBLAME_FIELDS(argument, value)
};

/// What a line was doing, as its author sees it.
struct Called {
  std::string function;  ///< The line called this function of torch's. It is empty if not known.
  std::string library;   ///< The line is this package's, and the program's own lies further out.
  bool is_derivative = false;  ///< torch was computing the gradient of that call.
  bool has_changed = false;    ///< The line's file no longer holds the code that ran.
  TORCHBLAME_FIELDS(function, library, is_derivative, has_changed)
};

/// An op, and how the program came to run it.
struct OpSite {
  std::string op;
  std::string node;  ///< In backward, this autograd node ran it.
  Called called;
  Family family = Family::Other;
  std::string forward_op;  ///< That node differentiates this op, if it is one of torch's.
  Family forward_family = Family::Other;
  bool is_inner = false;  ///< The op is only a step inside the function that was called.
  TORCHBLAME_FIELDS(op, node, called, family, forward_op, forward_family, is_inner)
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
  /// One element of an argument that is a list of numbers.
  std::optional<double> element(std::string_view argument, std::int64_t index) const;
};

}  // namespace torchblame::detail
