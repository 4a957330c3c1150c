// A weight reaches the loss only through NumPy, `torch.tensor(t)` or a threshold.

#include "anomaly/findings/describe.h"
#include "anomaly/findings/lost_graphs.h"
#include "anomaly/findings/starved_weights.h"

namespace torchblame::detail {
namespace {

bool share_line(const Value& first, const Value& second) {
  const Place one = place_of(lines_of(first.trace));
  const Place other = place_of(lines_of(second.trace));
  return one.file == other.file && one.line == other.line;
}

// A `detach` or a `no_grad` of its own says that the weights behind it are meant to stay. NumPy
// demands a `detach`, so one on its line says nothing.
std::optional<FindingForm> accident_of(const Route& route) {
  const Value& cut = *route.cut;
  if (route.is_label || cut.cut == CutKind::NoGrad || cut.cut == CutKind::Gradient)
    return std::nullopt;
  if (cut.cut == CutKind::Discrete)
    return route.is_detached || route.exit != nullptr ? std::nullopt
                                                      : std::optional(FindingForm::Threshold);
  if (route.exit != nullptr)
    return share_line(cut, *route.exit) ? std::optional(route.exit->exit) : std::nullopt;
  const FindingForm form = form_of_cut(cut, FindingForm::Usual);
  return form == FindingForm::Copy ? std::optional(form) : std::nullopt;
}

class CutWeight final : public StarvedWeights {
 public:
  explicit CutWeight(Inquiry& shared) : StarvedWeights(shared, FindingCode::CutWeight) {}

 private:
  Intent judge(const Route& route) override {
    return accident_of(route) ? Intent::Faulty : Intent::Meant;
  }

  Diagnosis explain(const Route& route, std::span<const WeightPtr> weights) override {
    Diagnosis finding = start_finding(
        {.code = FindingCode::CutWeight, .form = accident_of(route).value(), .steps = kManySteps},
        route.cut->trace.resolve(), weights);
    add_cut(finding, *route.cut);
    relate_effect(finding, route.reader->trace);
    return finding;
  }
};

}  // namespace

std::unique_ptr<Detector> cut_weight_detector(Inquiry& inquiry) {
  return std::make_unique<CutWeight>(inquiry);
}

}  // namespace torchblame::detail
