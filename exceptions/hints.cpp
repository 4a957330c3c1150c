#include "exceptions/hints.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "exceptions/text.h"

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
bool made_from_finite(const Birth& birth, NonFinite kind) {
  return birth.kind == kind && !birth.from_mask;
}

bool is_zero_by_zero(const Birth& birth) {
  return birth.family == Family::Divide && made_from_finite(birth, kNaN) &&
         birth.facts.value("other").value_or(0) == 0;
}

bool divides_by_zero(const Birth& birth) {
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

// A finite forward value whose derivative is infinite.
Found singular_gradient(const Birth& birth) {
  if (!divides_by_zero(birth)) return std::nullopt;
  if (birth.node_family == Family::SquareRoot) {
    return Cause{
        "the gradient of sqrt at zero",
        "sqrt has an infinite slope at 0; use (x + eps).sqrt() or x.clamp(min=eps).sqrt()"};
  }
  if (birth.node_family == Family::Power) {
    return Cause{
        "the gradient of a power below 1 at zero",
        "x ** p has an infinite slope at 0 when p < 1; clamp the base to a small eps first"};
  }
  if (birth.node_family == Family::Log) {
    return Cause{"the gradient of log at zero",
                 "log has an infinite slope at 0; clamp its input to a small eps first"};
  }
  if (birth.node_family == Family::ArcSine) {
    return Cause{"the gradient of acos or asin at 1 or -1",
                 "the slope is infinite there; clamp the input to [-1 + eps, 1 - eps]"};
  }
  if (birth.node_family == Family::StandardDeviation) {
    return Cause{"the gradient of std at zero",
                 "std has an infinite slope when all values are equal; use (x.var() + eps).sqrt()"};
  }
  return std::nullopt;
}

Found zero_divisor(const Birth& birth) {
  if (!divides_by_zero(birth)) return std::nullopt;
  if (birth.in_optimizer && birth.facts.result.dtype == "float16") {
    return Cause{"a zero denominator in a float16 optimizer step",
                 "an eps of 1e-8, Adam's default, is 0 in float16; keep the weights in float32 "
                 "and use autocast, or set eps=1e-4"};
  }
  return Cause{is_zero_by_zero(birth) ? "0 / 0" : "a division by zero",
               "the divisor is 0 there; add a small eps to it, or clamp it away from 0"};
}

Found outside_domain(const Birth& birth) {
  const auto input = birth.facts.value("self");
  const bool is_real = !birth.facts.result.dtype.starts_with("complex");
  const bool was_negative = is_real && made_from_finite(birth, kNaN);
  if (birth.family == Family::Log) {
    if (made_from_finite(birth, kNegInf)) {
      return Cause{"the log of zero",
                   "log(0) is -inf; clamp the input to a small eps, or use log_softmax, "
                   "logsigmoid or log1p where one fits"};
    }
    if (was_negative) {
      return Cause{"the log of a negative number",
                   "log needs a positive input; find out why it is negative, or clamp it"};
    }
  }
  if ((birth.family == Family::SquareRoot || birth.family == Family::ReciprocalRoot) &&
      was_negative) {
    return Cause{"the square root of a negative number",
                 "if rounding took the input just below 0, clamp it with min=eps"};
  }
  if ((birth.family == Family::ArcSine || birth.family == Family::ArcTanh) && input &&
      std::abs(*input) >= 1) {
    return Cause{fmt::format("{} of {:.9g}", birth.op, *input),
                 "clamp the input to [-1 + eps, 1 - eps]"};
  }
  const auto exponent = birth.facts.value("exponent");
  if (birth.family == Family::Power && is_negative(input) && exponent &&
      *exponent != std::trunc(*exponent)) {
    return Cause{"a negative base with a fractional exponent",
                 "a fractional power needs a base that is not negative; clamp it, or use "
                 "x.sign() * x.abs() ** p"};
  }
  return std::nullopt;
}

Found masked_value(const Birth& birth) {
  if (!birth.from_mask || birth.kind != kNaN) return std::nullopt;
  if (birth.family == Family::Softmax) {
    return Cause{"a fully masked softmax row",
                 "softmax of a row that is all -inf is NaN; leave one position unmasked, or mask "
                 "with torch.finfo(dtype).min and zero that row afterwards"};
  }
  if (birth.family == Family::Multiply &&
      (is_zero(birth.facts.value("self")) || is_zero(birth.facts.value("other")))) {
    return Cause{"0 times a masked value",
                 "0 * inf is NaN; replace the masked values with masked_fill before multiplying"};
  }
  return std::nullopt;
}

Found too_few_values(const Birth& birth) {
  const OpFacts& facts = birth.facts;
  const TensorFacts* input = facts.operand("self");
  if (input == nullptr || birth.kind != kNaN) return std::nullopt;
  const bool is_spread =
      birth.family == Family::StandardDeviation || birth.family == Family::Variance;
  if (input->numel() == 0 && (is_spread || birth.family == Family::Mean ||
                              birth.family == Family::Loss || birth.family == Family::ClassLoss)) {
    return Cause{"a mean over no values",
                 "the input is empty; skip this term, or divide its sum by max(count, 1)"};
  }
  if (is_spread && input->numel() == facts.result.numel() &&
      facts.value("correction").value_or(1) >= 1) {
    return Cause{fmt::format("the {} of one sample", birth.op.substr(0, 3)),
                 "one sample has no unbiased spread; use correction=0, or drop batches of one"};
  }
  const TensorFacts* target = facts.operand("target");
  const auto ignored = facts.value("ignore_index");
  if (birth.family == Family::ClassLoss && target != nullptr && target->census && ignored &&
      target->census->min == ignored && target->census->max == ignored) {
    return Cause{"a batch whose labels are all ignored",
                 fmt::format("every label is ignore_index ({}), so the mean is 0 / 0; drop such "
                             "samples, or use reduction=\"sum\" and divide by max(count, 1)",
                             number_text(*ignored))};
  }
  return std::nullopt;
}

Found overflow(const Birth& birth) {
  const TensorFacts& result = birth.facts.result;
  if (birth.kind == kNaN || birth.from_mask) return std::nullopt;
  if (birth.family == Family::Exp) {
    return Cause{"an overflow in exp",
                 fmt::format("exp overflows {} above {:.2f}; subtract the maximum first, or use "
                             "logsumexp, softmax or softplus",
                             result.dtype, std::log(result.largest)),
                 true};
  }
  const auto is_ordinary = [](std::optional<double> value) { return value && *value != 0; };
  const bool only_grows =
      birth.only_overflows ||
      (birth.family == Family::Power && is_ordinary(birth.facts.value("self"))) ||
      (birth.family == Family::Divide && is_ordinary(birth.facts.value("other")));
  if (!only_grows) return std::nullopt;
  return Cause{birth.family == Family::Copy
                   ? fmt::format("an overflow in a cast to {}", result.dtype)
                   : fmt::format("an overflow in {}", birth.op),
               fmt::format("{} holds at most {}; scale the operands down{}", result.dtype,
                           number_text(result.largest),
                           result.dtype == "float16" ? ", or use bfloat16 or float32 here" : ""),
               true};
}

}  // namespace

std::optional<Cause> find_cause(const Birth& birth) {
  for (const auto rule :
       {singular_gradient, zero_divisor, outside_domain, masked_value, too_few_values, overflow}) {
    if (auto cause = rule(birth)) return cause;
  }
  return std::nullopt;
}

std::string replay_help() {
  return "fused kernels hide their ops; put @torchblame.replay on the step to get the exact line";
}

std::string unselected_branch_help() {
  return "where() and masks hide a bad value from the result but not from the gradient, as "
         "0 * inf is NaN; make the input safe first, as in f(torch.where(ok, x, 1.0))";
}

}  // namespace torchblame::detail
