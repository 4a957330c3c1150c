#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "exceptions/report/op_family.h"

namespace torchblame::detail {

/// Which variants of an op the observer sees.
enum class Watch : std::uint8_t {
  BySchema,  ///< The observer sees those that read a tensor, and make or write one.
  Never,     ///< The op returns memory that is not filled yet, or only changes what a tensor views.
  /// The observer sees the variant that writes nothing, although that makes no new values.
  OutOfPlace,
  /// The observer sees the variant that autograd counts as a write, although no value changes.
  InPlace,
};

/// What the observer does for an op besides scanning its results.
enum class Special : std::uint8_t {
  None,
  Detach,
  Item,        ///< The op turns a tensor into a number.
  Lift,        ///< The op announces a tensor that was made from a list or an array.
  BatchNorm,   ///< The op writes its running statistics while training, and does not declare it.
  Collective,  ///< The op fills its first argument later, on another thread.
  Test,        ///< The op tells values that are not finite from others, as any comparison does.
  Repair,      ///< The op replaces values that are not finite.
  Transfer,    ///< The op may move a batch to another device or to pinned memory.
  Renorm,      ///< The op changes a weight in the forward pass.
  Backward,    ///< This stands for a call of `backward` or `grad` that has returned.
  ToNumPy,     ///< These two stand for the methods by which values leave torch without any op.
  ToList,
};

/// How large a result can get, given how large the operands are. A finite operand must give a
/// finite result within that size, and so must each value that the op computes on the way.
/// `bounds.cpp` has the formulas. The `_foreach_` variants of an op are always scanned.
enum class Growth : std::uint8_t {
  Unknown,
  Unrecorded,     ///< The op blanks a tensor, which an extension may then fill without any op.
  NoLarger,       ///< No result is larger than the largest operand or number.
  Unit,           ///< No result is larger than 1.
  Sum,            ///< The op adds its operands, each times its numbers.
  Blend,          ///< The op mixes two operands by a weight.
  Product,        ///< The op multiplies its operands, and may add one.
  Cubic,          ///< The op computes nothing larger than the cube of their product.
  SumOfProducts,  ///< The op sums such products over the elements of an operand.
  Power,          ///< The op raises its operand to a number.
  Quotient,       ///< The op divides by its last operand.
};

/// Which argument holds an op's indices, and what they count.
enum class Indexing : std::uint8_t {
  None,
  Rows,      ///< `indices` counts the rows of the first argument.
  Advanced,  ///< `indices` has a tensor for some of the dimensions of `self`, as in `x[i, j]`.
  Classes,   ///< `target` counts the classes of `self`.
  Flat,      ///< `index` counts the elements of `self`.
  Slices,    ///< Each value of `index` picks a slice along `dim`.
  SlicesFromEitherEnd,  ///< This is like `Slices`, and takes negative indices too.
  Elements,             ///< Each value of `index` picks one element along `dim`.
};

/// What an op computes, for the rules that are about particular ops.
enum class Math : std::uint8_t {
  Other,
  Add,
  Subtract,
  SubtractFrom,
  Negate,
  Multiply,
  Divide,
  Power,
  AddScaled,  ///< The op adds a multiple of something to its first operand.
  Sum,
  Mean,
  Clamp,
  Round,  ///< The op is a step function, whose gradient is 0.
  PickLargest,
  IndexOfLargest,
  Sigmoid,
  LogSigmoid,
  Softmax,
  LogSoftmax,
  LossOfLogits,
  Clone,
  Expand,
  Unsqueeze,
  Scatter,
  Zero,
  Fill,
  FusedStep,  ///< The op is a whole step of an optimizer.
  TellNan,    ///< The op's result shows which values are NaN.
  Broadcast,
  Dropout,
};

using Traits = std::uint32_t;
/// The op only copies or selects values. That implies `kMakesNoNan`.
inline constexpr Traits kCopies = 1 << 0;
/// The op cannot make a NaN from finite operands.
inline constexpr Traits kMakesNoNan = 1 << 1;
/// An Inf that the op makes from finite operands can only be an overflow.
inline constexpr Traits kInfIsOverflow = 1 << 2;
/// Each result comes from the operands at its own position, although torch does not tag the op so.
inline constexpr Traits kPointwise = 1 << 3;
/// The op is not pointwise, although it has a `_foreach_` variant.
inline constexpr Traits kReduces = 1 << 4;
/// What the op's target held before does not matter.
inline constexpr Traits kFills = 1 << 5;
/// The op's lists are independent columns, as those of a `_foreach_` op are.
inline constexpr Traits kColumns = 1 << 6;
/// A -inf in an operand is a mask to the op.
inline constexpr Traits kTakesMasks = 1 << 7;
/// The collective sends what its target holds.
inline constexpr Traits kSendsTarget = 1 << 8;
/// The collective leaves each rank its shard of a sum, as FSDP does with gradients.
inline constexpr Traits kShards = 1 << 9;
/// Given a sparse operand, the op writes only where that has values.
inline constexpr Traits kTakesSparse = 1 << 10;

/// On a GPU, a non-finite value in the op's first operand trips an assert that kills the context.
inline constexpr Traits kAssertsFinite = 1 << 11;

/// Each value of the result is one of the first operand that is read.
inline constexpr Traits kSelects = 1 << 12;
/// From finite operands, the op gives 0 only for a result that is too small for its dtype.
inline constexpr Traits kUnderflows = 1 << 13;
/// From values that are not negative, the op gives 0 only if they are 0.
inline constexpr Traits kKeepsZeros = 1 << 14;
/// The op puts the dimensions in another order.
inline constexpr Traits kPermutes = 1 << 15;
/// The op takes only a shape, a dtype or a device from its operand, as `zeros_like` does.
inline constexpr Traits kReadsOnlyForm = 1 << 16;
/// Attention pads the statistics that it returns beside its result with +inf.
inline constexpr Traits kPadsStatistics = 1 << 17;
/// The op leaves a part of its result unwritten.
inline constexpr Traits kLeavesGaps = 1 << 18;

/// These are logged like ops, although they are no calls of the dispatcher.
inline constexpr const char* kCompiledGraph = "compiled code";
inline constexpr const char* kBackwardCall = "a backward call";
inline constexpr const char* kToEmptyCall = "to_empty";
inline constexpr const char* kNumPyCall = "a call of numpy";
inline constexpr const char* kListCall = "a call of tolist";

/// All that is known of an op beyond its schema.
struct OpRow {
  std::string_view stem;
  Family family = Family::Other;
  Traits traits = 0;
  Growth growth = Growth::Unknown;
  Indexing indexing = Indexing::None;
  Special special = Special::None;
  Watch watch = Watch::BySchema;
  Math math = Math::Other;
};

/// An op's name without what marks its variants: "div" for "aten::_foreach_div_". The name of an
/// op outside `aten` is its own stem.
std::string_view stem_of(std::string_view name);

/// The row of the op with this full name. An op that has none gets the defaults.
const OpRow& row_of(std::string_view name);

/// The stem of the op that a built-in autograd node differentiates: "sqrt" for "SqrtBackward0". It
/// is empty for any other node.
std::string op_of_node(std::string_view name);

/// The row of that op.
const OpRow& row_of_node(std::string_view name);

std::span<const OpRow> op_rows();

}  // namespace torchblame::detail
