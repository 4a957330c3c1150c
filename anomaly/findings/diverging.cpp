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

Diagnosis finding_of_growth(const Evidence& evidence, const OptimizerRecord* owner, Trace line) {
  const Trigger trigger = evidence.growth.value().trigger;
  FindingFacts facts{.code = FindingCode::Diverging};
  if (trigger == Trigger::RaisedRate && owner != nullptr && owner->is_scheduled_since_step) {
    facts.form = FindingForm::Scheduled;
    line = owner->latest_schedule;
  } else if (trigger == Trigger::Rate && owner != nullptr && owner->construction) {
    facts.form = FindingForm::Construction;
    line = owner->construction;
  }
  Diagnosis finding = start_finding(std::move(facts), lines_of(line));
  finding.evidence.growth = evidence.growth;
  finding.evidence.explosion = evidence.explosion;
  finding.samples = evidence.explosion.value().onset.samples;
  return finding;
}

bool is_among(const WeakView& leader, std::span<const at::Tensor> weights) {
  return std::ranges::any_of(weights, [&](const at::Tensor& weight) {
    return std::ranges::any_of(unwrapped(weight), [&](const at::Tensor& part) {
      return storage_of(part) == leader.region().storage;
    });
  });
}

}  // namespace

void Diverging::see_step(const OptimizerRecord& optimizer, std::span<const at::Tensor> weights,
                         Inquiry& inquiry) {
  if (!suspicion_ && !finding_) suspect_explosion();
  if (suspicion_ && is_among(suspicion_->leader, weights)) {
    suspicion_->step = Trace::capture();
    make_finding(&optimizer, inquiry);
  } else if (suspicion_ && suspicion_->steps_left-- == 0) {
    make_finding(nullptr, inquiry);
  }
  if (!peak_ || peak_->has_arrived()) hand_in(inquiry);
}

void Diverging::conclude(Inquiry& inquiry) {
  if (suspicion_) make_finding(nullptr, inquiry);
  hand_in(inquiry);
}

void Diverging::suspect_explosion() {
  std::optional<Explosion> explosion = take_explosion();
  if (!explosion) return;
  const Sizes sizes = sizes_so_far(false);
  Diagnosis state{.losses = latest_losses()};
  state.evidence.explosion = std::move(explosion);
  add_growth(state, sizes);
  if (!state.evidence.growth) return;
  const std::size_t leader = state.evidence.growth->leader;
  const bool is_stepped = std::ranges::any_of(
      sizes.histories[leader], [](const SizeSample& each) { return std::isfinite(each.rate); });
  suspicion_ = {std::move(state.evidence), sizes.weights[leader], Trace::capture(),
                is_stepped ? kManySteps : 0};
}

void Diverging::make_finding(const OptimizerRecord* owner, Inquiry& inquiry) {
  const Suspicion suspicion = std::exchange(suspicion_, std::nullopt).value();
  if (inquiry.is_settled(FindingCode::Diverging, suspicion.step)) return;
  inquiry.settle(FindingCode::Diverging, suspicion.step);
  finding_ = finding_of_growth(suspicion.evidence, owner, suspicion.step);
  const at::Tensor weight = suspicion.leader.lock();
  if (owner != nullptr && memory_of(weight) && !weight.is_cpu())
    peak_ = HostCopy::of(peaks_with_torch({&weight, 1}).front().values);
}

void Diverging::hand_in(Inquiry& inquiry) {
  if (!finding_) return;
  Diagnosis& finding = inquiry.findings.emplace_back(std::move(*finding_));
  finding_.reset();
  if (const auto peak = std::exchange(peak_, std::nullopt); peak && peak->has_arrived()) {
    double& size = finding.evidence.growth.value().to;
    size = std::fmax(size, std::abs(peak->value_at(0)));
  }
}

}  // namespace torchblame::detail
