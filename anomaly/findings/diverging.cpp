#include "anomaly/findings/diverging.h"

#include <utility>

#include "anomaly/base/losses.h"
#include "anomaly/explain/run_state.h"
#include "anomaly/findings/describe.h"

namespace torchblame::detail {

void find_diverging(Inquiry& inquiry, const OptimizerRecord& optimizer) {
  std::optional<Explosion> explosion = take_explosion();
  const Trace step = explosion ? Trace::capture() : Trace();
  if (!explosion || inquiry.is_settled(FindingCode::Diverging, step)) return;
  Diagnosis state{.losses = latest_losses()};
  state.evidence.explosion = std::move(explosion);
  add_growth(state, true);
  const auto& growth = state.evidence.growth;
  if (!growth) return;
  inquiry.settle(FindingCode::Diverging, step);

  FindingFacts facts{.code = FindingCode::Diverging};
  Trace line = step;
  if (growth->trigger == Trigger::RaisedRate && optimizer.is_scheduled_since_step) {
    facts.form = FindingForm::Scheduled;
    line = optimizer.latest_schedule;
  } else if (growth->trigger == Trigger::Rate && optimizer.construction) {
    facts.form = FindingForm::Construction;
    line = optimizer.construction;
  }
  Diagnosis& finding =
      inquiry.findings.emplace_back(start_finding(std::move(facts), lines_of(line)));
  finding.evidence.growth = growth;
  finding.evidence.explosion = std::move(state.evidence.explosion);
  finding.samples = finding.evidence.explosion->onset.samples;
}

}  // namespace torchblame::detail
