#pragma once

#include <cstdint>

namespace torchblame::detail {

/// Why an op made a non-finite value, as far as its operands prove it.
enum class Cause : std::uint8_t {
  GradientOfSqrt,
  GradientOfPower,
  GradientOfLog,
  GradientOfArcSine,
  GradientOfStd,
  ZeroByZero,
  DivisionByZero,
  HalfPrecisionEps,
  LogOfZero,
  LogOfNegative,
  RootOfNegative,
  OutsideUnitRange,
  FractionalPower,
  MaskedSoftmaxRow,
  ZeroTimesMask,
  MeanOfNothing,
  StdOfOneSample,
  VarOfOneSample,
  AllLabelsIgnored,
  ExpOverflow,
  CastOverflow,
  Overflow,
  NormalisationOverflow,
  // These belong to one function of torch's, whatever op inside it has made the value.
  CtcTooShort,
  KlMasked,
  KlZeroTarget,
  KlNegativeTarget,
  RepeatedEigenvalues,
  RepeatedSingularValues,
  AngleNearZero,
  ConstantVariable,
  NormalizeZero,
  SpectralNormZero,
  WeightNormZero,
  MaskedAttentionRow,
};

}  // namespace torchblame::detail
