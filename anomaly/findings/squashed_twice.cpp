// A loss that expects raw scores is given probabilities.

#include "anomaly/findings/describe.h"

namespace torchblame::detail {
namespace {

bool squashes_again(const Value& first, const Value& second) {
  if (second.is(Math::LossOfLogits)) return first.is(Math::Sigmoid);
  if (!first.is(Math::Softmax)) return false;
  if (!second.is(Math::LogSoftmax)) return true;
  // Normalising the rows and then the columns is a method of its own.
  const bool is_same_axis = second.inputs[0] != &first || first.axis() == second.axis();
  return is_same_axis && first.axis_length() == second.axis_length() && first.axis_length() > 1;
}

class SquashedTwice final : public Detector {
 public:
  using Detector::Detector;

  void see_pass(const Pass& pass) override {
    for (const Value* second : pass.differentiated) {
      if (!second->is(Math::LogSoftmax, Family::ClassLoss, Math::LossOfLogits)) continue;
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
