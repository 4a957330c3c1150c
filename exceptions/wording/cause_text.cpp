#include "exceptions/wording/cause_text.h"

#include <fmt/format.h>

#include <cmath>

#include "exceptions/report/text.h"
#include "exceptions/wording/call_text.h"
#include "exceptions/wording/function_text.h"

namespace torchblame::detail {
namespace {

Advice overflow_advice(std::string phrase, const TensorFacts& result) {
  return {.phrase = std::move(phrase),
          .why = fmt::format("{} holds at most {}", result.dtype, number_text(result.largest)),
          .to_call = result.dtype == "float16" ? "use bfloat16 or float32 here" : "",
          .to_data = "scale the operands down"};
}

bool is_reduction(const Birth& birth) {
  const OpFacts& facts = birth.facts;
  return !birth.site.called.is_derivative && birth.site.family != Family::MatrixProduct &&
         birth.site.family != Family::Convolution && !facts.operands.empty() &&
         facts.result.shape.size() < facts.operands[0].shape.size();
}

Advice labels_advice(const Birth& birth) {
  const auto ignored = birth.facts.value("ignore_index");
  return {
      .phrase = "a batch whose labels are all ignored",
      .why = ignored
                 ? fmt::format("every label is ignore_index ({}), so the mean is 0 / 0",
                               number_text(*ignored))
                 : "the loss was summed over no label, and is divided by their count, which is 0",
      .to_call =
          ignored ? "use reduction=\"sum\" and divide by max(count, 1)" : "divide by max(count, 1)",
      .to_data = "drop the samples that have no label left, as after truncation"};
}

Advice advice_for(Cause cause, const Birth& birth) {
  constexpr const char* kDivisorFix = "add a small eps to it, or clamp it away from 0";
  constexpr const char* kUnitFix = "clamp the input to [-1 + eps, 1 - eps]";
  const TensorFacts& result = birth.facts.result;
  const std::string site = site_text(birth.site);
  switch (cause) {
    case Cause::GradientOfSqrt:
      return {"the gradient of sqrt at zero", "sqrt has an infinite slope at 0",
              "use (x + eps).sqrt() or x.clamp(min=eps).sqrt()"};
    case Cause::GradientOfPower:
      return {"the gradient of a power below 1 at zero",
              "x ** p has an infinite slope at 0 when p < 1",
              "clamp the base to a small eps first"};
    case Cause::GradientOfLog:
      return {"the gradient of log at zero", "log has an infinite slope at 0",
              "clamp its input to a small eps first"};
    case Cause::GradientOfArcSine:
      return {fmt::format("the gradient of {} at 1 or -1", birth.site.forward_op),
              "the slope is infinite there", kUnitFix};
    case Cause::GradientOfStd:
      return {"the gradient of std at zero", "std has an infinite slope when all values are equal",
              "use (x.var() + eps).sqrt()"};
    case Cause::ZeroByZero:
      return {"0 / 0", "the divisor is 0 there", kDivisorFix};
    case Cause::DivisionByZero:
      if (birth.site.family == Family::Power || birth.site.family == Family::ReciprocalRoot)
        return {"a negative power of zero", "the input is 0 there", kDivisorFix};
      return {"a division by zero", "the divisor is 0 there", kDivisorFix};
    case Cause::HalfPrecisionEps:
      return {.phrase = "a zero denominator in a float16 optimizer step",
              .why = "an eps of 1e-8, Adam's default, is 0 in float16",
              .to_data = "keep the weights in float32 and use autocast, or set eps=1e-4"};
    case Cause::LogOfZero:
      return {
          "the log of zero", "log(0) is -inf",
          "clamp the input to a small eps, or use log_softmax, logsigmoid or log1p where one fits"};
    case Cause::LogOfNegative:
      return {"the log of a negative number", "log needs a positive input",
              "find out why it is negative, or clamp it"};
    case Cause::RootOfNegative:
      return {"the square root of a negative number", "a root needs an input that is not negative",
              "if rounding took it just below 0, clamp it with min=eps"};
    case Cause::OutsideUnitRange: {
      const auto input = birth.facts.value("self");
      return {input ? fmt::format("{} of {:.9g}", birth.site.op, *input)
                    : birth.site.op + " outside its domain",
              birth.site.op + " needs an input between -1 and 1", kUnitFix};
    }
    case Cause::FractionalPower:
      return {"a negative base with a fractional exponent",
              "a fractional power needs a base that is not negative",
              birth.facts.value("exponent") > 0 ? "clamp it, or use x.sign() * x.abs() ** p"
                                                : "clamp it to a small eps"};
    case Cause::MaskedSoftmaxRow:
      return {.phrase = "a fully masked softmax row",
              .why = "softmax of a row that is all -inf is NaN",
              .to_op = "mask with torch.finfo(dtype).min and zero that row afterwards",
              .to_data = "leave one position unmasked"};
    case Cause::ZeroTimesMask:
      return {"0 times a masked value", "0 * inf is NaN",
              "replace the masked values with masked_fill before multiplying"};
    case Cause::MeanOfNothing:
      return {.phrase = "a mean over no values",
              .why = "the input is empty",
              .to_call = "skip this term, or divide its sum by max(count, 1)"};
    case Cause::StdOfOneSample:
    case Cause::VarOfOneSample:
      return {.phrase = cause == Cause::StdOfOneSample ? "the std of one sample"
                                                       : "the var of one sample",
              .why = "one sample has no unbiased spread",
              .to_op = "use correction=0",
              .to_data = "see that there are at least two, as with drop_last=True for a batch"};
    case Cause::AllLabelsIgnored:
      return labels_advice(birth);
    case Cause::ExpOverflow:
      return {"an overflow in exp",
              fmt::format("exp overflows {} above {:.2f}", result.dtype, std::log(result.largest)),
              "subtract the maximum first, or use logsumexp, softmax, sigmoid or softplus where "
              "one fits"};
    case Cause::CastOverflow:
      return overflow_advice("an overflow in a cast to " + result.dtype, result);
    case Cause::Overflow:
      if (result.dtype == "float16" && is_reduction(birth))
        return {"an overflow in " + site,
                "float16 holds at most 65504, which a sum of many values soon passes",
                "cast the operands with .float() first, and keep the result in float32"};
      return overflow_advice("an overflow in " + site, result);
    case Cause::NormalisationOverflow:
      return {.phrase = "an overflow in " + site,
              .why = "it squares its input, which is too large for that",
              .to_data = "scale the input down"};
    default:
      return function_advice(cause, birth);
  }
}

}  // namespace

CauseText cause_text(Cause cause, const Birth& birth) {
  Advice advice = advice_for(cause, birth);
  const OpSite& site = birth.site;
  const std::string& library = site.called.library;
  // Nothing tells whether this op is the program's own, or a part of one of torch's derivatives.
  if (birth.compiled != Compiled::No && site.called.is_derivative)
    return {advice.phrase + " in the backward pass of compiled code", advice.why};
  // In a derivative, only the causes that are named after it are about the program's own op.
  const bool is_inner =
      site.is_inner ||
      (site.called.is_derivative && !advice.phrase.starts_with("the gradient") &&
       site.forward_family != Family::Divide && site.forward_family != Family::Multiply);
  std::string fixes = advice.to_data;
  const auto offer = [&](const std::string& fix) {
    if (!fix.empty()) fixes += (fixes.empty() ? "" : ", or ") + fix;
  };
  if (library.empty()) offer(advice.to_call);
  if (library.empty() && !is_inner) offer(advice.to_op);
  if (is_inner && !advice.to_op.empty()) {
    advice.phrase += " inside " + (advice.phrase.starts_with("the gradient") ? function_text(site)
                                                                             : site_text(site));
  }
  if (!fixes.empty()) return {advice.phrase, advice.why + "; " + fixes};
  return {advice.phrase,
          fmt::format("this happens inside {}, so look at the values that you give it{}",
                      library.empty() ? function_text(site) : library,
                      !library.empty() && contains(advice.to_op, "eps")
                          ? ", and at its eps if it has one"
                          : "")};
}

}  // namespace torchblame::detail
