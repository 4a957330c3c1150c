#include "anomaly/findings/diverging.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "anomaly/base/losses.h"
#include "anomaly/explain/run_state.h"
#include "anomaly/findings/describe.h"
#include "anomaly/nonfinite/torch_scan.h"

namespace torchblame::detail {

void Diverging::see_step(const OptimizerRecord& optimizer, Inquiry& inquiry) {
  std::optional<Explosion> explosion = suspicion_ ? std::nullopt : take_explosion();
  const Trace step = explosion ? Trace::capture() : Trace();
  if (explosion && !inquiry.is_settled(FindingCode::Diverging, step)) {
    Suspicion own{std::move(*explosion), latest_losses(), step, optimizer, sizes_so_far(false)};
    for (std::size_t i = 0; i < own.sizes.weights.size(); ++i) {
      const at::Tensor weight = own.sizes.weights[i].lock();
      if (!weight.defined() || weight.is_cpu()) continue;
      if (auto peak = HostCopy::of(peak_with_torch(weight)))
        own.peaks.emplace_back(i, std::move(*peak));
    }
    suspicion_ = std::move(own);
  }
  judge(inquiry);
}

void Diverging::judge(Inquiry& inquiry) {
  const auto has_arrived = [](const auto& each) { return each.second.has_arrived(); };
  if (!suspicion_ || !std::ranges::all_of(suspicion_->peaks, has_arrived)) return;
  Suspicion own = std::move(*suspicion_);
  suspicion_.reset();
  for (const auto& [position, peak] : own.peaks)
    own.sizes.add_present(position, static_cast<float>(std::abs(peak.values().at(0))));
  Diagnosis state{.losses = std::move(own.losses)};
  state.evidence.explosion = own.explosion;
  add_growth(state, own.sizes);
  const auto& growth = state.evidence.growth;
  if (!growth) return;
  inquiry.settle(FindingCode::Diverging, own.step);

  FindingFacts facts{.code = FindingCode::Diverging};
  Trace line = own.step;
  if (growth->trigger == Trigger::RaisedRate && own.optimizer.is_scheduled_since_step) {
    facts.form = FindingForm::Scheduled;
    line = own.optimizer.latest_schedule;
  } else if (growth->trigger == Trigger::Rate && own.optimizer.construction) {
    facts.form = FindingForm::Construction;
    line = own.optimizer.construction;
  }
  Diagnosis& finding =
      inquiry.findings.emplace_back(start_finding(std::move(facts), lines_of(line)));
  finding.evidence.growth = growth;
  finding.samples = own.explosion.onset.samples;
  finding.evidence.explosion = std::move(own.explosion);
}

}  // namespace torchblame::detail
