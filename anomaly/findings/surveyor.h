#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "anomaly/findings/detector.h"
#include "anomaly/findings/diverging.h"
#include "anomaly/findings/ranks_drift.h"
#include "anomaly/graph/nodes.h"

namespace torchblame::detail {

/// An optimizer's address. A new one at the same address is announced, or differs in its weights.
using OptimizerId = std::uintptr_t;

/// The weights of one group end at this position among those of all groups.
struct GroupEnd {
  std::size_t position;
  double rate;  ///< This is NaN if the rate is no plain number.
};

struct Update {
  OptimizerId optimizer = 0;
  std::span<const at::Tensor> weights;
  std::span<const GroupEnd> groups;
};

/// Decides when one thread is surveyed, and shows the detectors what is seen then. Between surveys
/// it only notices what is new, at a cost that does not grow with the model.
class Surveyor {
 public:
  /// Begins a survey, or lengthens one, unless too many steps have been surveyed lately.
  void look_again();
  void note_construction(OptimizerId optimizer);
  void note_schedule(OptimizerId optimizer);

  void before_pass(std::span<const at::Tensor> leaves);
  /// `gradients` has one for each of `weights`, and may have more.
  void after_pass(const BackwardRequest& request, const Trace& call,
                  std::span<const at::Tensor> weights, std::span<const at::Tensor> gradients);
  void before_update(const Update& update, bool is_torchs, bool is_after_closure);
  void after_update();
  /// A scope is about to close, so what was to show by then has not.
  void conclude();
  /// Ends the survey without a finding.
  void stop();
  /// A new scope may have a new run, whose first steps are worth a survey again.
  void renew_allowance() { surveyed_steps_ = 0; }
  void forget();

  Inquiry inquiry;

 private:
  bool is_open() const { return !detectors_.empty(); }
  void open();
  void ask_program(const Program::Occasion& occasion);
  bool is_round_complete() const;
  void plan_next_step(OptimizerId optimizer);
  std::shared_ptr<OptimizerRecord> record_of(const Update& update);
  OptimizerStep describe(const Update& update, std::shared_ptr<OptimizerRecord> record);

  std::vector<std::unique_ptr<Detector>> detectors_;
  std::unordered_map<OptimizerId, std::shared_ptr<OptimizerRecord>> optimizers_;
  std::map<std::int64_t, RanksDrift> drifts_;  // These go by their optimizers' first steps.
  Diverging diverging_;
  std::shared_ptr<const Batch> latest_batch_;
  std::unordered_set<std::uint64_t> known_losses_;
  std::uint64_t latest_pass_ = 0;  // This is a tick.
  std::int64_t calls_of_all_threads_ = -1;
  std::int64_t steps_ = 0;
  std::int64_t next_routine_survey_ = kManySteps;
  std::int64_t surveyed_steps_ = 0;
  // A round has a step of each optimizer. The survey goes on for some, even without a suspicion.
  std::unordered_set<OptimizerId> round_;
  int rounds_left_ = 0;
  int steps_of_survey_ = 0;
  int passes_since_step_ = 0;
};

/// This thread's.
Surveyor& surveyor();

}  // namespace torchblame::detail
