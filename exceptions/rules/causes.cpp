#include "exceptions/rules/causes.h"

#include <cmath>
#include <limits>

#include "exceptions/report/text.h"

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

// An op that works in place has overwritten its input, which must then be inferred from the result.
bool lacks_input(const BirthClues& birth) {
  const TensorFacts* input = birth.facts.operand("self");
  return input != nullptr && input->overwritten;
}

bool has_zero_input(const BirthClues& birth) {
  return is_zero(birth.facts.value("self")) ||
         (lacks_input(birth) && birth.kind != kNaN && !birth.from_mask);
}

bool is_zero_by_zero(const BirthClues& birth) {
  return birth.site.family == Family::Divide && made_from_finite(birth, kNaN) &&
         birth.facts.value("other").value_or(0) == 0;
}

bool divides_by_zero(const BirthClues& birth) {
  const OpFacts& facts = birth.facts;
  if (birth.site.family == Family::Divide || birth.site.family == Family::Remainder) {
    return is_zero(facts.value("other")) || is_zero(facts.value("scalar")) ||
           is_zero_by_zero(birth);
  }
  if (birth.site.family == Family::ReciprocalRoot) return birth.kind != kNaN;
  if (birth.site.family == Family::Reciprocal) return has_zero_input(birth);
  if (birth.site.family == Family::Power) {
    return has_zero_input(birth) && is_negative(facts.value("exponent"));
  }
  return birth.site.family == Family::DivideAndAdd && is_zero(facts.value("tensor2"));
}

// The forward value was finite, but its derivative is infinite.
Found singular_gradient(const BirthClues& birth) {
  if (!birth.site.called.is_derivative || !divides_by_zero(birth)) return std::nullopt;
  switch (birth.site.forward_family) {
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
  if (is_zero_by_zero(birth) && birth.divides_class_loss) return Cause::AllLabelsIgnored;
  return is_zero_by_zero(birth) ? Cause::ZeroByZero : Cause::DivisionByZero;
}

Found outside_domain(const BirthClues& birth) {
  const auto input = birth.facts.value("self");
  const bool is_real = !birth.facts.result.is_complex;
  const bool was_negative = is_real && made_from_finite(birth, kNaN);
  if (birth.site.family == Family::Log) {
    if (made_from_finite(birth, kNegInf)) return Cause::LogOfZero;
    if (was_negative) return Cause::LogOfNegative;
  }
  if ((birth.site.family == Family::SquareRoot || birth.site.family == Family::ReciprocalRoot) &&
      was_negative) {
    return Cause::RootOfNegative;
  }
  if ((birth.site.family == Family::ArcSine || birth.site.family == Family::ArcTanh) && is_real &&
      (input ? std::abs(*input) >= 1 : !birth.from_mask)) {
    return Cause::OutsideUnitRange;
  }
  const auto exponent = birth.facts.value("exponent");
  if (birth.site.family == Family::Power && (input ? *input < 0 : was_negative) && exponent &&
      *exponent != std::trunc(*exponent)) {
    return Cause::FractionalPower;
  }
  return std::nullopt;
}

Found masked_value(const BirthClues& birth) {
  if (!birth.from_mask || birth.kind != kNaN) return std::nullopt;
  if (birth.site.family == Family::Softmax) return Cause::MaskedSoftmaxRow;
  if (birth.site.family == Family::Multiply && !birth.facts.result.is_complex)
    return Cause::ZeroTimesMask;
  return std::nullopt;
}

Found too_few_values(const BirthClues& birth) {
  const OpFacts& facts = birth.facts;
  const TensorFacts* input = facts.operand("self");
  if (input == nullptr || birth.kind != kNaN) return std::nullopt;
  const bool is_spread =
      birth.site.family == Family::StandardDeviation || birth.site.family == Family::Variance;
  if (input->numel() == 0 &&
      (is_spread || birth.site.family == Family::Mean || birth.site.family == Family::Loss ||
       birth.site.family == Family::ClassLoss)) {
    return Cause::MeanOfNothing;
  }
  if (is_spread && input->numel() == facts.result.numel() &&
      facts.value("correction").value_or(1) >= 1) {
    return birth.site.family == Family::Variance ? Cause::VarOfOneSample : Cause::StdOfOneSample;
  }
  const TensorFacts* target = facts.operand("target");
  const auto ignored = facts.value("ignore_index");
  if (birth.site.family == Family::ClassLoss && target != nullptr && target->census && ignored &&
      target->census->min == ignored && target->census->max == ignored) {
    return Cause::AllLabelsIgnored;
  }
  return std::nullopt;
}

// The layer squares its input, in float32 if that is narrower.
Found normalisation_overflow(const BirthClues& birth) {
  const Family family = birth.site.family;
  const TensorFacts* input = birth.facts.operand("input");
  if ((family != Family::LayerNorm && family != Family::ChannelNorm) || input == nullptr ||
      !input->census || !input->census->max)
    return std::nullopt;
  const double size = std::max(-*input->census->min, *input->census->max);
  const double largest = std::max<double>(input->largest, std::numeric_limits<float>::max());
  return size > std::sqrt(largest) ? Found(Cause::NormalisationOverflow) : std::nullopt;
}

Found in_kl_div(const BirthClues& birth) {
  if (birth.site.called.is_derivative)
    return birth.site.forward_op == "xlogy" && divides_by_zero(birth) ? Found(Cause::KlZeroTarget)
                                                                      : std::nullopt;
  if (birth.from_mask) return Cause::KlMasked;
  return birth.site.op == "xlogy" && birth.kind == kNaN ? Found(Cause::KlNegativeTarget)
                                                        : std::nullopt;
}

Found in_derivative(const BirthClues& birth) {
  const std::string& op = birth.site.forward_op;
  if (!birth.site.called.is_derivative) return std::nullopt;
  if (is_one_of(op, {"angle", "atan2"}) &&
      (divides_by_zero(birth) || birth.site.family == Family::Divide ||
       birth.site.family == Family::Reciprocal))
    return Cause::AngleNearZero;
  if (!divides_by_zero(birth)) return std::nullopt;
  if (is_one_of(op, {"linalg_eigh", "linalg_eig"})) return Cause::RepeatedEigenvalues;
  return op == "linalg_svd" ? Found(Cause::RepeatedSingularValues) : std::nullopt;
}

Found in_known_function(const BirthClues& birth) {
  const OpSite& site = birth.site;
  const std::string& function = site.called.function;
  if (function == "kl_div") return in_kl_div(birth);
  if (site.called.is_derivative) return in_derivative(birth);
  if (site.family == Family::Ctc && birth.kind == kPosInf && !birth.from_mask)
    return Cause::CtcTooShort;
  if (function == "MultiheadAttention" && masked_value(birth) == Cause::MaskedSoftmaxRow)
    return Cause::MaskedAttentionRow;
  if (site.op == "weight_norm_interface" && made_from_finite(birth, kNaN))
    return Cause::WeightNormZero;
  if (!divides_by_zero(birth)) return std::nullopt;
  if (function == "corrcoef") return Cause::ConstantVariable;
  if (is_one_of(function, {"normalize", "cosine_similarity"})) return Cause::NormalizeZero;
  if (function == "spectral_norm") return Cause::SpectralNormZero;
  return function == "weight_norm" ? Found(Cause::WeightNormZero) : std::nullopt;
}

Found overflow(const BirthClues& birth) {
  if (birth.kind == kNaN || birth.from_mask) return std::nullopt;
  if (birth.site.family == Family::Exp) return Cause::ExpOverflow;
  const auto is_ordinary = [](std::optional<double> value) { return value && *value != 0; };
  const bool only_grows =
      birth.only_overflows ||
      (birth.site.family == Family::Power &&
       (is_ordinary(birth.facts.value("self")) || birth.facts.value("exponent") > 0.0)) ||
      (birth.site.family == Family::Divide && is_ordinary(birth.facts.value("other")));
  if (!only_grows) return std::nullopt;
  return birth.site.family == Family::Copy ? Cause::CastOverflow : Cause::Overflow;
}

}  // namespace

std::optional<Cause> find_cause(const BirthClues& birth) {
  for (const auto rule : {in_known_function, singular_gradient, zero_divisor, outside_domain,
                          masked_value, too_few_values, normalisation_overflow, overflow}) {
    if (auto cause = rule(birth)) return cause;
  }
  return std::nullopt;
}

bool is_overflow(Cause cause) {
  return cause == Cause::ExpOverflow || cause == Cause::CastOverflow || cause == Cause::Overflow;
}

bool is_at_zero(Cause cause) {
  using enum Cause;
  return cause == LogOfZero || cause == GradientOfLog || cause == ZeroByZero ||
         cause == DivisionByZero || cause == KlZeroTarget;
}

}  // namespace torchblame::detail
