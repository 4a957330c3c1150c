#pragma once

#include <cstdint>

namespace torchblame::detail {

/// Ops that a report explains alike. `anomaly/ops/op_table.cpp` gives each op its family.
enum class Family : std::uint8_t {
  Other,
  // These families have a known way to make a non-finite value.
  ArcSine,  ///< The family includes the arc cosine, which has the same domain.
  ArcTanh,
  Copy,
  Ctc,
  Divide,
  DivideAndAdd,
  Exp,
  Log,
  Loss,  ///< The op takes a mean over its input.
  ClassLoss,
  Mean,
  Multiply,
  Power,
  Reciprocal,
  Remainder,
  ReciprocalRoot,
  Softmax,
  SquareRoot,
  StandardDeviation,
  Variance,
  // These families have a known demand on the shapes or dtypes of their operands.
  ChannelNorm,
  Concatenate,
  Convolution,
  Embedding,
  LayerNorm,
  Linear,
  MatrixProduct,
  Reshape,
  Stack,
  // These families leave values out.
  MaskedFill,
  Where,
  // These families raise because of a value.
  Assertion,
  Factorization,  ///< The op leaves a status, which a `StatusCheck` tests on the same line.
  StatusCheck,
  // These families stand for work that is not one op.
  CompiledGraph,
  PinMemory,
};

}  // namespace torchblame::detail
