#include "exceptions/wording/function_text.h"

#include <fmt/format.h>

#include "exceptions/report/text.h"

namespace torchblame::detail {
namespace {

std::string ctc_lengths_text(const OpFacts& facts) {
  const Rows* rows = facts.result.census ? facts.result.census->rows_with(kPosInf) : nullptr;
  const std::int64_t row = rows == nullptr ? 0 : rows->first.front();
  const auto input = facts.element("input_lengths", row);
  const auto target = facts.element("target_lengths", row);
  if (rows == nullptr || !input || !target)
    return "ctc_loss needs an input step for each label, and one more between equal ones";
  return fmt::format("row {} has an input length of {} for a target length of {}{}", row,
                     number_text(*input), number_text(*target),
                     *input < *target ? "" : ", and equal labels need a blank between them");
}

Advice normalize_advice(const Birth& birth) {
  const bool is_half = birth.facts.result.dtype == "float16";
  return {.phrase = fmt::format("{} of a vector of length 0", birth.site.called.function),
          .why = is_half ? "its eps rounds to 0 in float16" : "its eps is 0",
          .to_call = is_half ? "pass eps=1e-4, or call it in float32" : "pass an eps above 0"};
}

}  // namespace

Advice function_advice(Cause cause, const Birth& birth) {
  switch (cause) {
    case Cause::CtcTooShort:
      return {.phrase = "ctc_loss of an input that is too short for its target",
              .why = ctc_lengths_text(birth.facts),
              .to_call = "pass zero_infinity=True",
              .to_data = "drop such samples, shorten the input less"};
    case Cause::KlMasked:
      return {.phrase = "kl_div of a masked log-probability",
              .why = "kl_div cannot take -inf, even where the target is 0",
              .to_data = "mask the logits with a finite number such as -1e4"};
    case Cause::KlZeroTarget:
      return {.phrase = "the gradient of kl_div at a target of 0",
              .why = "the target requires grad, and kl_div has no slope where that is 0",
              .to_call = "pass its log_softmax with log_target=True",
              .to_data = "detach() the target"};
    case Cause::KlNegativeTarget:
      return {.phrase = "kl_div of a negative target",
              .why = "the target must hold probabilities",
              .to_call = "pass log_target=True if it holds their logs",
              .to_data = "give it the softmax of your scores"};
    case Cause::RepeatedEigenvalues:
      return {.phrase = fmt::format("the gradient of {} at equal eigenvalues",
                                    birth.site.forward_op == "linalg_eig" ? "eig" : "eigh"),
              .why = "the gradient of the eigenvectors divides by the gaps between the eigenvalues",
              .to_call = "detach() the eigenvectors",
              .to_data = "add a different small number to each entry of the diagonal"};
    case Cause::RepeatedSingularValues:
      return {.phrase = "the gradient of svd at singular values that are equal or 0",
              .why = "the gradient of U and V divides by the singular values and by their gaps",
              .to_call = "use svdvals if you need only the values",
              .to_data = "add a little noise to the matrix"};
    case Cause::AngleNearZero:
      return {
          .phrase = fmt::format("the gradient of {} near 0", birth.site.forward_op),
          .why = "it divides by the square of the magnitude, which is too small there",
          .to_data = "replace the tiny inputs first, as in torch.where(z.abs() < 1e-6, 1e-6, z)"};
    case Cause::ConstantVariable:
      return {.phrase = "corrcoef of a variable that is constant",
              .why = "a constant row has no correlation, and corrcoef takes no eps",
              .to_call = "divide torch.cov(x) by the outer product of (x.var(1) + eps).sqrt()",
              .to_data = "leave that row out"};
    case Cause::NormalizeZero:
      return normalize_advice(birth);
    case Cause::SpectralNormZero:
      return {.phrase = "spectral_norm of a weight that is all 0",
              .why = "it divides the weight by its norm, and its eps does not guard that",
              .to_data = "do not start this weight at 0"};
    case Cause::WeightNormZero:
      return {.phrase = "weight_norm of a row that is all 0",
              .why = "it divides each row by its norm",
              .to_data =
                  "start the weight at random values, and set its magnitude (weight_g or "
                  "original0) to 0 instead"};
    default:
      return {
          .phrase = "a query of MultiheadAttention whose keys are all masked",
          .why = "key_padding_mask and attn_mask together leave it nothing to attend to",
          .to_data = "leave one key of each sample unmasked, as in key_padding_mask[:, 0] = False"};
  }
}

}  // namespace torchblame::detail
