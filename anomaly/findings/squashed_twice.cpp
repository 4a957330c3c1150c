// A loss that expects raw scores is given probabilities.

#include "anomaly/findings/describe.h"

namespace torchblame::detail {
namespace {

bool squashes_again(const Value& first, const Value& second) {
  if (second.is({"binary_cross_entropy_with_logits"})) return first.is({"sigmoid"});
  if (!first.is({"softmax"})) return false;
  if (!second.is({"log_softmax"})) return true;
  // Normalising the rows and then the columns is a method of its own.
  const bool is_same_axis = second.inputs[0] != &first || first.axis() == second.axis();
  return is_same_axis && first.axis_length() == second.axis_length() && first.axis_length() > 1;
}

class SquashedTwice final : public Detector {
 public:
  using Detector::Detector;

  void see_pass(const Pass& pass) override {
    for (const Value* second : pass.graph) {
      if (!second->is(
              {"log_softmax", "nll_loss", "nll_loss2d", "binary_cross_entropy_with_logits"}))
        continue;
      const Value* first = second->inputs[0];
      while (first->passes_on()) first = first->inputs[0];
      if (!first->has_graph || !squashes_again(*first, *second) ||
          inquiry.is_settled(FindingCode::SquashedTwice, first->trace))
        continue;
      inquiry.settle(FindingCode::SquashedTwice, first->trace);
      const std::string called = called_at(lines_of(second->trace)).function;
      const bool is_nll = second->op->family == Family::ClassLoss;
      Diagnosis& finding = inquiry.findings.emplace_back(start_finding(
          {.code = FindingCode::SquashedTwice,
           .op = first->op->stem,
           .next_op = is_nll ? "nll_loss" : (called.empty() ? second->op->stem : called)},
          first->trace.resolve()));
      finding.blame.op = first->op->name;
      relate_effect(finding, second->trace);
    }
  }
};

}  // namespace

std::unique_ptr<Detector> squashed_twice_detector(Inquiry& inquiry) {
  return std::make_unique<SquashedTwice>(inquiry);
}

}  // namespace torchblame::detail
