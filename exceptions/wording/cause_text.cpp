#include "exceptions/wording/cause_text.h"

#include <fmt/format.h>

#include <cmath>

#include "exceptions/text.h"

namespace torchblame::detail {
namespace {

std::string overflow_help(const TensorFacts& result) {
  return fmt::format("{} holds at most {}; scale the operands down{}", result.dtype,
                     number_text(result.largest),
                     result.dtype == "float16" ? ", or use bfloat16 or float32 here" : "");
}

}  // namespace

CauseText cause_text(Cause cause, const Birth& birth) {
  constexpr const char* kDivisorHelp =
      "the divisor is 0 there; add a small eps to it, or clamp it away from 0";
  constexpr const char* kOneSampleHelp =
      "one sample has no unbiased spread; use correction=0, or drop batches of one";
  const TensorFacts& result = birth.facts.result;
  switch (cause) {
    case Cause::GradientOfSqrt:
      return {"the gradient of sqrt at zero",
              "sqrt has an infinite slope at 0; use (x + eps).sqrt() or x.clamp(min=eps).sqrt()"};
    case Cause::GradientOfPower:
      return {"the gradient of a power below 1 at zero",
              "x ** p has an infinite slope at 0 when p < 1; clamp the base to a small eps first"};
    case Cause::GradientOfLog:
      return {"the gradient of log at zero",
              "log has an infinite slope at 0; clamp its input to a small eps first"};
    case Cause::GradientOfArcSine:
      return {"the gradient of acos or asin at 1 or -1",
              "the slope is infinite there; clamp the input to [-1 + eps, 1 - eps]"};
    case Cause::GradientOfStd:
      return {"the gradient of std at zero",
              "std has an infinite slope when all values are equal; use (x.var() + eps).sqrt()"};
    case Cause::ZeroByZero:
      return {"0 / 0", kDivisorHelp};
    case Cause::DivisionByZero:
      return {"a division by zero", kDivisorHelp};
    case Cause::HalfPrecisionEps:
      return {"a zero denominator in a float16 optimizer step",
              "an eps of 1e-8, Adam's default, is 0 in float16; keep the weights in float32 "
              "and use autocast, or set eps=1e-4"};
    case Cause::LogOfZero:
      return {"the log of zero",
              "log(0) is -inf; clamp the input to a small eps, or use log_softmax, "
              "logsigmoid or log1p where one fits"};
    case Cause::LogOfNegative:
      return {"the log of a negative number",
              "log needs a positive input; find out why it is negative, or clamp it"};
    case Cause::RootOfNegative:
      return {"the square root of a negative number",
              "if rounding took the input just below 0, clamp it with min=eps"};
    case Cause::OutsideUnitRange:
      return {fmt::format("{} of {:.9g}", birth.site.op, birth.facts.value("self").value()),
              "clamp the input to [-1 + eps, 1 - eps]"};
    case Cause::FractionalPower:
      return {"a negative base with a fractional exponent",
              "a fractional power needs a base that is not negative; clamp it, or use "
              "x.sign() * x.abs() ** p"};
    case Cause::MaskedSoftmaxRow:
      return {"a fully masked softmax row",
              "softmax of a row that is all -inf is NaN; leave one position unmasked, or mask "
              "with torch.finfo(dtype).min and zero that row afterwards"};
    case Cause::ZeroTimesMask:
      return {"0 times a masked value",
              "0 * inf is NaN; replace the masked values with masked_fill before multiplying"};
    case Cause::MeanOfNothing:
      return {"a mean over no values",
              "the input is empty; skip this term, or divide its sum by max(count, 1)"};
    case Cause::StdOfOneSample:
      return {"the std of one sample", kOneSampleHelp};
    case Cause::VarOfOneSample:
      return {"the var of one sample", kOneSampleHelp};
    case Cause::AllLabelsIgnored:
      return {"a batch whose labels are all ignored",
              fmt::format("every label is ignore_index ({}), so the mean is 0 / 0; drop such "
                          "samples, or use reduction=\"sum\" and divide by max(count, 1)",
                          number_text(birth.facts.value("ignore_index").value()))};
    case Cause::ExpOverflow:
      return {"an overflow in exp",
              fmt::format("exp overflows {} above {:.2f}; subtract the maximum first, or use "
                          "logsumexp, softmax or softplus",
                          result.dtype, std::log(result.largest))};
    case Cause::CastOverflow:
      return {"an overflow in a cast to " + result.dtype, overflow_help(result)};
    case Cause::Overflow:
      break;
  }
  return {"an overflow in " + birth.site.op, overflow_help(result)};
}

}  // namespace torchblame::detail
