#include "anomaly/findings/diverging.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "anomaly/base/losses.h"
#include "anomaly/explain/run_state.h"
#include "anomaly/findings/describe.h"
#include "anomaly/nonfinite/torch_scan.h"

namespace torchblame::detail {
namespace {

Diagnosis finding_of_growth(const Evidence& evidence, const OptimizerRecord& optimizer,
                            Trace line) {
  const Trigger trigger = evidence.growth.value().trigger;
  FindingFacts facts{.code = FindingCode::Diverging};
  if (trigger == Trigger::RaisedRate && optimizer.is_scheduled_since_step) {
    facts.form = FindingForm::Scheduled;
    line = optimizer.latest_schedule;
  } else if (trigger == Trigger::Rate && optimizer.construction) {
    facts.form = FindingForm::Construction;
    line = optimizer.construction;
  }
  Diagnosis finding = start_finding(std::move(facts), lines_of(line));
  finding.evidence.growth = evidence.growth;
  finding.evidence.explosion = evidence.explosion;
  finding.samples = evidence.explosion.value().onset.samples;
  return finding;
}

}  // namespace

void Diverging::see_step(const OptimizerRecord& optimizer, Inquiry& inquiry) {
  std::optional<Explosion> explosion = finding_ ? std::nullopt : take_explosion();
  const Trace step = explosion ? Trace::capture() : Trace();
  if (explosion && !inquiry.is_settled(FindingCode::Diverging, step)) {
    const Sizes sizes = sizes_so_far(false);
    Diagnosis state{.losses = latest_losses()};
    state.evidence.explosion = std::move(explosion);
    add_growth(state, sizes);
    if (const auto& growth = state.evidence.growth) {
      inquiry.settle(FindingCode::Diverging, step);
      finding_ = finding_of_growth(state.evidence, optimizer, step);
      const at::Tensor weight = sizes.weights[growth->leader].lock();
      if (weight.defined() && !weight.is_cpu()) peak_ = HostCopy::of(peak_with_torch(weight));
    }
  }
  judge(inquiry);
}

void Diverging::judge(Inquiry& inquiry) {
  if (!finding_ || (peak_ && !peak_->has_arrived())) return;
  Diagnosis& finding = inquiry.findings.emplace_back(std::move(*finding_));
  finding_.reset();
  if (const auto peak = std::exchange(peak_, std::nullopt)) {
    double& size = finding.evidence.growth.value().to;
    size = std::fmax(size, std::abs(peak->values().at(0)));
  }
}

}  // namespace torchblame::detail
