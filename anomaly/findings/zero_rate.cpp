// Every group that has gradients has a learning rate of 0.

#include <algorithm>

#include "anomaly/findings/describe.h"
#include "anomaly/findings/late_findings.h"

namespace torchblame::detail {
namespace {

class ZeroRate final : public Detector {
 public:
  using Detector::Detector;

  void see_step(const OptimizerStep& step) override {
    std::vector<WeightPtr> held_still;
    for (const SteppedWeight& each : step.weights) {
      if (!each.has_gradient) continue;
      // One optimizer may be held at 0 while another works. One of the program's own may have
      // other rates than those that it calls so.
      if (each.rate != 0 || !step.is_torchs) return steps_.clear();
      held_still.push_back(each.weight);
    }
    OptimizerRecord& optimizer = *step.optimizer;
    if (held_still.empty() || optimizer.awaits_end ||
        inquiry.is_settled(FindingCode::ZeroRate, step.call)) {
      steps_.erase(step.optimizer);
      return;
    }
    if (++steps_[step.optimizer] < kManySteps) return;
    steps_.clear();

    FindingForm form = FindingForm::Usual;
    if (optimizer.latest_schedule)
      form = optimizer.is_scheduled_since_step ? FindingForm::Scheduled : FindingForm::Unstepped;
    // The scheduler is not at fault if the rate was above 0 after it last set that.
    if (form == FindingForm::Unstepped && optimizer.has_had_rate) form = FindingForm::Usual;
    const Stack stack =
        lines_of(form == FindingForm::Usual ? step.call : optimizer.latest_schedule);
    Diagnosis finding = start_finding(
        {.code = FindingCode::ZeroRate, .form = form, .steps = kManySteps}, stack, held_still);
    relate_effect(finding, step.call);
    // A warm-up from 0 that is stepped once in an epoch looks the same until that epoch ends.
    if (!optimizer.has_had_rate &&
        (form == FindingForm::Usual ||
         (form == FindingForm::Unstepped && program().may_be_stepped(stack)))) {
      optimizer.awaits_end = true;
      report_if_idle_to_the_end(std::move(finding));
      return;
    }
    inquiry.settle(FindingCode::ZeroRate, step.call);
    inquiry.findings.push_back(std::move(finding));
  }

  Surveying needs() const override { return steps_.empty() ? Surveying::Off : Surveying::Weights; }

 private:
  std::map<std::shared_ptr<OptimizerRecord>, int> steps_;
};

}  // namespace

std::unique_ptr<Detector> zero_rate_detector(Inquiry& inquiry) {
  return std::make_unique<ZeroRate>(inquiry);
}

}  // namespace torchblame::detail
