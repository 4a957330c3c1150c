// Reentrant checkpointing keeps no graph if none of its inputs requires grad.

#include <unordered_map>

#include "anomaly/findings/describe.h"
#include "anomaly/findings/starved_weights.h"

namespace torchblame::detail {
namespace {

bool runs_checkpointed_call(const StackFrame& frame) {
  return frame.function == "CheckpointFunction.forward";
}

class CutByCheckpoint final : public StarvedWeights {
 public:
  explicit CutByCheckpoint(Inquiry& shared)
      : StarvedWeights(shared, FindingCode::CutByCheckpoint) {}

 private:
  // If gradients were off outside the call too, the weights are frozen on purpose.
  Intent judge(const Route& route) override {
    const Value& cut = *route.cut;
    if (cut.cut != CutKind::NoGrad || !cut.is_under_grad || route.is_detached || route.is_label)
      return Intent::Unrelated;
    const auto [known, is_new] = is_checkpointed_.try_emplace(cut.trace.hash());
    if (is_new) known->second = std::ranges::any_of(lines_of(cut.trace), runs_checkpointed_call);
    return known->second ? Intent::Faulty : Intent::Unrelated;
  }

  Frames blamed_frames(Frames cut) const override { return outside(cut, runs_checkpointed_call); }

  Diagnosis explain(const Route& route, std::span<const WeightPtr> weights) override {
    return start_finding({.code = FindingCode::CutByCheckpoint, .steps = kManySteps},
                         blamed_frames(route.cut->trace.resolve()), weights);
  }

  std::unordered_map<std::uint64_t, bool> is_checkpointed_;
};

}  // namespace

std::unique_ptr<Detector> cut_by_checkpoint_detector(Inquiry& inquiry) {
  return std::make_unique<CutByCheckpoint>(inquiry);
}

}  // namespace torchblame::detail
