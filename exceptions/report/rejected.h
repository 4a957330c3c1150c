#pragma once

// The typed part of a report about operands that torch has rejected.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "exceptions/report/facts.h"

namespace torchblame::detail {

/// Two operands that an op could not combine.
struct Mismatch {
  enum class In : std::uint8_t { Size, Device, Dtype };
  In in = In::Size;
  std::size_t left = 0;  ///< Both are positions among the operands.
  std::size_t right = 0;
  std::int64_t dim = 0;        ///< The left operand has the wrong size in this dimension.
  std::int64_t needs = 0;      ///< The right one needs this size there.
  std::int64_t right_dim = 0;  ///< That follows from this dimension of its own.
  TORCHBLAME_FIELDS(in, left, right, dim, needs, right_dim)
};

/// What an op demands of one tensor of indices.
struct IndexLimit {
  enum class Of : std::uint8_t { EmbeddingRows, Classes, Elements, Dimension };
  std::string argument;
  Of of = Of::Dimension;
  std::int64_t low = 0;   ///< This is 0, or `-size` where negative indices count from the end.
  std::int64_t size = 0;  ///< This is the first index that is too large.
  std::int64_t dim = 0;
  std::vector<std::int64_t> shape;  ///< The tensor that is indexed has this shape.
  TORCHBLAME_FIELDS(argument, of, low, size, dim, shape)
};

struct BadIndex {
  IndexLimit limit;
  std::vector<std::int64_t> position;
  std::int64_t value = 0;
  std::size_t operand = 0;  ///< The indices have this position among the operands.
  TORCHBLAME_FIELDS(limit, position, value, operand)
};

/// The op that raised an exception, or whose kernel is about to.
struct FailedOp {
  std::string op;
  OpFacts facts;
  std::optional<Mismatch> mismatch;
  std::optional<BadIndex> bad_index;
  OpSite site;
  TORCHBLAME_FIELDS(op, facts, mismatch, bad_index, site)
};

/// What an operand was rejected for.
enum class Property : std::uint8_t {
  Dtype,
  Device,
  Rank,
  Size,   ///< The property is the size of one dimension.
  Shape,  ///< The property is the shape as a whole.
  Value,
  Inference,
  Graph,  ///< The output of `grad` does not depend on the operand.
};

inline bool is_of_shape(Property property) {
  return property == Property::Rank || property == Property::Size || property == Property::Shape;
}

/// What is known of the line to which a property has been followed.
enum class Reach : std::uint8_t {
  Introduced,   ///< The result of its call has the property, and no operand had.
  FirstFilled,  ///< The op filled a tensor that was there before, and whose making was not seen.
  LastWritten,  ///< The op wrote to the tensor's memory last, perhaps to another part of it.
  Joined,       ///< The op took the values from several tensors.
  Earliest,     ///< What its operands were made from is not known.
  Shared,       ///< The op was the last to write to memory that others can write to as well.
  Sampled,  ///< The line returns the samples that torch's own collator has made the tensor from.
};

struct Introduction {
  Reach reach = Reach::Earliest;
  Called called;
  std::string op;
  std::optional<TensorFacts> before;  ///< This is the call's main operand, if it had any.
  TensorFacts after;
  bool is_in_worker = false;  ///< A loader's worker has seen this, for the first batch of its kind.
  TORCHBLAME_FIELDS(reach, called, op, before, after, is_in_worker)
};

/// An operand that was rejected. It is empty of any introduction if its origin is not known.
struct Offender {
  TensorFacts tensor;
  Property property = Property::Dtype;
  std::int64_t dim = 0;  ///< These two are set for `Property::Size`, as in `Mismatch`.
  std::int64_t needs = 0;
  std::optional<Introduction> introduction;
  /// On its way from there, the dtype has spread to a narrower tensor in this op.
  std::optional<Introduction> promotion;
  bool is_limit = false;  ///< The size is no fault in itself, but what a bad index exceeds.
  TORCHBLAME_FIELDS(tensor, property, dim, needs, introduction, promotion, is_limit)
};

/// A setting of an optimizer that is no real number, or that the optimizer has refused.
struct BadSetting {
  std::string name;  ///< An example is "param_groups[0]['lr']".
  std::string type;
  std::string value;
  TORCHBLAME_FIELDS(name, type, value)
};

/// The keys of a checkpoint and those of its model differ only in one name, such as "module".
struct WrappedKeys {
  std::string part;
  bool is_in_saved = true;  ///< If not, the model's keys have it.
  TORCHBLAME_FIELDS(part, is_in_saved)
};

/// A loader that has no batch to give, and on which the failing line depends.
struct EmptyLoader {
  std::string name;          ///< The name is empty if torch has refused to build the loader.
  std::int64_t samples = 0;  ///< Its dataset has this many,
  std::int64_t drawn = 0;    ///< and its sampler draws this many of them.
  std::optional<std::int64_t> batch_size;
  bool drops_last = false;
  TORCHBLAME_FIELDS(name, samples, drawn, batch_size, drops_last)
};

/// Why torch has refused, where its message tells and a remedy is known.
enum class Refusal : std::uint8_t {
  NotPositiveDefinite,
  Singular,
  HalfGradients,
  NoGradients,
  FunctionsGradient
};

}  // namespace torchblame::detail
