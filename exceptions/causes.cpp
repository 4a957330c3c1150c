#include "exceptions/causes.h"

#include <cmath>

namespace torchblame::detail {
namespace {

using Found = std::optional<Cause>;

bool is_zero(std::optional<double> value) {
  return value && *value == 0;
}

bool is_negative(std::optional<double> value) {
  return value && *value < 0;
}

// Where an operand's value is gone or on a GPU, a function with one way to a result still tells.
bool made_from_finite(const BirthClues& birth, NonFinite kind) {
  return birth.kind == kind && !birth.from_mask;
}

bool is_zero_by_zero(const BirthClues& birth) {
  return birth.family == Family::Divide && made_from_finite(birth, kNaN) &&
         birth.facts.value("other").value_or(0) == 0;
}

bool divides_by_zero(const BirthClues& birth) {
  const OpFacts& facts = birth.facts;
  if (birth.family == Family::Divide || birth.family == Family::Remainder) {
    return is_zero(facts.value("other")) || is_zero(facts.value("scalar")) ||
           is_zero_by_zero(birth);
  }
  if (birth.family == Family::ReciprocalRoot) return birth.kind != kNaN;
  if (birth.family == Family::Reciprocal) return is_zero(facts.value("self"));
  if (birth.family == Family::Power) {
    return is_zero(facts.value("self")) && is_negative(facts.value("exponent"));
  }
  return birth.family == Family::DivideAndAdd && is_zero(facts.value("tensor2"));
}

// The forward value was finite, but its derivative is infinite.
Found singular_gradient(const BirthClues& birth) {
  if (!divides_by_zero(birth)) return std::nullopt;
  switch (birth.node_family) {
    case Family::SquareRoot:
      return Cause::GradientOfSqrt;
    case Family::Power:
      return Cause::GradientOfPower;
    case Family::Log:
      return Cause::GradientOfLog;
    case Family::ArcSine:
      return Cause::GradientOfArcSine;
    case Family::StandardDeviation:
      return Cause::GradientOfStd;
    default:
      return std::nullopt;
  }
}

Found zero_divisor(const BirthClues& birth) {
  if (!divides_by_zero(birth)) return std::nullopt;
  if (birth.in_optimizer && birth.facts.result.dtype == "float16") return Cause::HalfPrecisionEps;
  return is_zero_by_zero(birth) ? Cause::ZeroByZero : Cause::DivisionByZero;
}

Found outside_domain(const BirthClues& birth) {
  const auto input = birth.facts.value("self");
  const bool is_real = !birth.facts.result.is_complex;
  const bool was_negative = is_real && made_from_finite(birth, kNaN);
  if (birth.family == Family::Log) {
    if (made_from_finite(birth, kNegInf)) return Cause::LogOfZero;
    if (was_negative) return Cause::LogOfNegative;
  }
  if ((birth.family == Family::SquareRoot || birth.family == Family::ReciprocalRoot) &&
      was_negative) {
    return Cause::RootOfNegative;
  }
  if ((birth.family == Family::ArcSine || birth.family == Family::ArcTanh) && input &&
      std::abs(*input) >= 1) {
    return Cause::OutsideUnitRange;
  }
  const auto exponent = birth.facts.value("exponent");
  if (birth.family == Family::Power && is_negative(input) && exponent &&
      *exponent != std::trunc(*exponent)) {
    return Cause::FractionalPower;
  }
  return std::nullopt;
}

Found masked_value(const BirthClues& birth) {
  if (!birth.from_mask || birth.kind != kNaN) return std::nullopt;
  if (birth.family == Family::Softmax) return Cause::MaskedSoftmaxRow;
  if (birth.family == Family::Multiply &&
      (is_zero(birth.facts.value("self")) || is_zero(birth.facts.value("other")))) {
    return Cause::ZeroTimesMask;
  }
  return std::nullopt;
}

Found too_few_values(const BirthClues& birth) {
  const OpFacts& facts = birth.facts;
  const TensorFacts* input = facts.operand("self");
  if (input == nullptr || birth.kind != kNaN) return std::nullopt;
  const bool is_spread =
      birth.family == Family::StandardDeviation || birth.family == Family::Variance;
  if (input->numel() == 0 && (is_spread || birth.family == Family::Mean ||
                              birth.family == Family::Loss || birth.family == Family::ClassLoss)) {
    return Cause::MeanOfNothing;
  }
  if (is_spread && input->numel() == facts.result.numel() &&
      facts.value("correction").value_or(1) >= 1) {
    return birth.family == Family::Variance ? Cause::VarOfOneSample : Cause::StdOfOneSample;
  }
  const TensorFacts* target = facts.operand("target");
  const auto ignored = facts.value("ignore_index");
  if (birth.family == Family::ClassLoss && target != nullptr && target->census && ignored &&
      target->census->min == ignored && target->census->max == ignored) {
    return Cause::AllLabelsIgnored;
  }
  return std::nullopt;
}

Found overflow(const BirthClues& birth) {
  if (birth.kind == kNaN || birth.from_mask) return std::nullopt;
  if (birth.family == Family::Exp) return Cause::ExpOverflow;
  const auto is_ordinary = [](std::optional<double> value) { return value && *value != 0; };
  const bool only_grows =
      birth.only_overflows ||
      (birth.family == Family::Power && is_ordinary(birth.facts.value("self"))) ||
      (birth.family == Family::Divide && is_ordinary(birth.facts.value("other")));
  if (!only_grows) return std::nullopt;
  return birth.family == Family::Copy ? Cause::CastOverflow : Cause::Overflow;
}

}  // namespace

std::optional<Cause> find_cause(const BirthClues& birth) {
  for (const auto rule :
       {singular_gradient, zero_divisor, outside_domain, masked_value, too_few_values, overflow}) {
    if (auto cause = rule(birth)) return cause;
  }
  return std::nullopt;
}

bool is_overflow(Cause cause) {
  return cause == Cause::ExpOverflow || cause == Cause::CastOverflow || cause == Cause::Overflow;
}

}  // namespace torchblame::detail
