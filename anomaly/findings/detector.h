#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <vector>

#include "anomaly/base/thread_state.h"
#include "anomaly/graph/graph.h"
#include "anomaly/graph/nodes.h"
#include "exceptions/report/diagnosis.h"

// What every detector is shown, and what it must answer.
namespace torchblame::detail {

/// A fault is reported after many steps if healthy code can look like it for a while, as in a
/// warm-up, and otherwise after a few.
inline constexpr int kManySteps = 16;
inline constexpr int kFewSteps = 4;
/// Routine surveys come at most this many steps apart.
inline constexpr std::int64_t kLongestGap = 1024;

/// For how many steps something has been seen.
struct Streak {
  int steps = 0;
  int absence = 0;  ///< The thing has not been seen in this many steps.
};

/// A streak for each of some things. `T` is a `Streak` with whatever else is known of one.
template <class Key, class T = Streak>
struct Streaks : std::map<Key, T> {
  /// The streak of something that is seen in this step.
  T& see(const Key& key, T&& fresh = {}) {
    T& streak = this->try_emplace(key, std::move(fresh)).first->second;
    streak.absence = 0;
    return streak;
  }

  /// Ends the streaks that `is_over`, and those of things that have not been seen for many steps.
  template <class IsOver>
  void end_step(IsOver is_over) {
    for (auto each = this->begin(); each != this->end();) {
      const bool ends = is_over(each->first, each->second) || each->second.absence++ > kManySteps;
      each = ends ? this->erase(each) : std::next(each);
    }
  }
};

/// One call of `backward`.
struct Pass {
  const Graph& graph;
  const WeightLedger& ledger;
  Trace call;
  Edges roots;
  std::vector<WeightPtr> reached;
  /// These two are empty unless the ops of the forward pass were surveyed.
  std::vector<Value*> losses;
  std::vector<Value*> differentiated;  ///< The gradient has gone through these, in no order.
};

/// What a thread remembers of an optimizer from one survey to the next.
struct OptimizerRecord {
  Trace construction;                    ///< The trace is empty if that was not seen.
  std::uint64_t constructed_at = 0;      ///< This is a tick.
  Trace latest_schedule;                 ///< A scheduler last set the rates here.
  bool is_scheduled_since_step = false;  ///< That was after the optimizer's first step.
  std::int64_t schedules = 0;
  std::size_t size = 0;
  WeakStorage first_weight;
  std::uint64_t stepped_at = 0;  ///< This is a tick.
  std::int64_t first_step =
      0;  ///< This and the next count the steps of all the thread's optimizers.
  std::int64_t latest_step = 0;
  bool is_idle = false;  ///< Its latest step had no gradient, or no rate above 0.
  bool has_had_rate = false;
  bool awaits_end = false;  ///< A finding comes if no optimizer has worked by then.
};

struct SteppedWeight {
  const at::Tensor* tensor;
  WeightPtr weight;
  double rate;
  bool has_gradient;  ///< One that has been filled with zeros since `backward` does not count.
};

/// One step of an optimizer, at the moment at which its gradients are final.
struct OptimizerStep {
  const Graph& graph;
  const WeightLedger& ledger;
  std::shared_ptr<OptimizerRecord> optimizer;
  Trace call;
  std::uint64_t tick = 0;
  bool is_torchs = false;         ///< The optimizer is one of torch's, and is certain to step.
  bool is_after_closure = false;  ///< One call of `step` may then count as several.
  bool has_gradient = false;      ///< This also counts weights whose values cannot be reached.
  std::vector<SteppedWeight> weights;

  bool holds_any(std::span<const WeightPtr> wanted) const {
    const std::set<WeightPtr> all(wanted.begin(), wanted.end());
    return std::ranges::any_of(weights,
                               [&](const auto& each) { return all.contains(each.weight); });
  }
  bool is_fresh(const Weight& weight) const { return weight.reached_at > optimizer->stepped_at; }
};

/// What the detectors of one thread share.
struct Inquiry {
  bool is_settled(FindingCode code, const Trace& line) const {
    return settled_lines.contains({code, line.hash()});
  }
  /// No later survey asks the question of this code about this line again.
  void settle(FindingCode code, const Trace& line) { settled_lines.emplace(code, line.hash()); }

  std::vector<Diagnosis> findings;
  std::set<std::pair<FindingCode, std::uint64_t>> settled_lines;
  /// This caches `Program::may_reach`, by the hashes of the two stacks.
  std::map<std::pair<std::uint64_t, std::uint64_t>, bool> reaches;
};

/// Looks for the fault of one code. It lives for one survey, so its counts are never stale.
class Detector {
 public:
  explicit Detector(Inquiry& shared) : inquiry(shared) {}
  virtual ~Detector() = default;

  /// A backward pass is about to add to the gradients of these leaves.
  virtual void see_leaves(std::span<const at::Tensor> /*leaves*/, const WeightLedger& /*ledger*/) {}
  virtual void see_pass(const Pass& /*pass*/) {}
  virtual void see_step(const OptimizerStep& /*step*/) {}
  /// What must be recorded up to the next step. The survey ends once no detector has a suspicion.
  virtual Surveying needs() const { return Surveying::Off; }

 protected:
  Inquiry& inquiry;
};

using MakeDetector = std::unique_ptr<Detector>(Inquiry&);
MakeDetector broadcast_detector;
MakeDetector cleared_early_detector;
MakeDetector cut_by_checkpoint_detector;
MakeDetector cut_weight_detector;
MakeDetector ddp_bypassed_detector;
MakeDetector dead_loss_term_detector;
MakeDetector flat_op_detector;
MakeDetector lost_to_rounding_detector;
MakeDetector never_cleared_detector;
MakeDetector revived_loss_detector;
MakeDetector squashed_twice_detector;
MakeDetector stale_optimizer_detector;
MakeDetector unregistered_parameter_detector;
MakeDetector zero_rate_detector;

}  // namespace torchblame::detail
