// Each update of a 16-bit weight is too small to change any of its bits.

#include <algorithm>
#include <deque>

#include "anomaly/findings/describe.h"
#include "anomaly/nonfinite/host_copy.h"

namespace torchblame::detail {
namespace {

class LostToRounding final : public Detector {
 public:
  using Detector::Detector;

  void see_step(const OptimizerStep& step) override {
    // Another optimizer may carry over what rounding has lost.
    if (!step.is_torchs) return;
    std::vector<WeightPtr> stuck;
    double rate = 0;
    for (const SteppedWeight& each : step.weights) {
      const c10::ScalarType type = each.weight->view.type();
      if ((type != c10::kBFloat16 && type != c10::kHalf) || each.weight->is_settled(kCode))
        continue;
      if (!extends_streak(each, step)) {
        streaks_.erase(each.weight);
      } else if (streaks_.at(each.weight).steps >= kManySteps) {
        if (stuck.empty()) rate = each.rate;
        stuck.push_back(each.weight);
      }
    }
    for (const WeightPtr& weight : stuck) weight->settle(kCode);
    streaks_.end_step(
        [](const WeightPtr& weight, const UnchangedStreak&) { return weight->is_settled(kCode); });
    if (stuck.empty() || inquiry.is_settled(kCode, step.call)) return;
    inquiry.settle(kCode, step.call);
    inquiry.findings.push_back(
        start_finding({.code = kCode,
                       .steps = kManySteps,
                       .tensors = {{.dtype = name_of(stuck[0]->view.type())}},
                       .rate = rate},
                      step.call.resolve(), stuck));
  }

  Surveying needs() const override {
    const auto has_lasted = [](const auto& each) { return each.second.copies_made > 1; };
    return std::ranges::any_of(streaks_, has_lasted) ? Surveying::Weights : Surveying::Off;
  }

 private:
  static constexpr FindingCode kCode = FindingCode::LostToRounding;
  static constexpr std::size_t kMaxStreaks = 256;

  struct Copies {
    HostCopy weight;
    HostCopy gradient;
  };
  // The weight has come through the steps of its streak unchanged.
  struct UnchangedStreak : Streak {
    double rate;
    std::uint64_t since;
    int copies_made = 0;
    std::deque<Copies> copies;  // The first is from before the steps that are not counted yet.
  };

  bool extends_streak(const SteppedWeight& each, const OptimizerStep& step) {
    if (!each.has_gradient || !(each.rate > 0) ||
        (streaks_.size() >= kMaxStreaks && !streaks_.contains(each.weight)))
      return false;
    UnchangedStreak& streak = streaks_.see(each.weight, {{}, each.rate, step.tick});
    // A warm-up begins with tiny updates, and a weight that is clamped may be held at its limit.
    if (each.rate > std::exchange(streak.rate, each.rate) ||
        each.weight->writes->last_outside_step > streak.since)
      return false;
    auto weight = HostCopy::of(*each.tensor);
    auto gradient = weight ? HostCopy::of(each.tensor->grad()) : std::nullopt;
    if (!gradient) return false;
    ++streak.copies_made;
    std::deque<Copies>& copies = streak.copies;
    copies.push_back({std::move(*weight), std::move(*gradient)});
    for (; copies.size() > 1 && copies[1].gradient.has_arrived(); copies.pop_front()) {
      if (!copies[0].weight.has_bits_of(copies[1].weight)) each.weight->settle(kCode);
      if (each.weight->is_settled(kCode) || copies[0].gradient.is_all_zero()) return false;
      ++streak.steps;
    }
    return true;
  }

  Streaks<WeightPtr, UnchangedStreak> streaks_;
};

}  // namespace

std::unique_ptr<Detector> lost_to_rounding_detector(Inquiry& inquiry) {
  return std::make_unique<LostToRounding>(inquiry);
}

}  // namespace torchblame::detail
