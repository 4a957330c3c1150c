#pragma once

#include <map>
#include <optional>
#include <vector>

#include "anomaly/findings/detector.h"

namespace torchblame::detail {

/// One way by which the values of some weights get into the loss without their graph.
struct Route {
  const Value* cut = nullptr;
  const Value* exit = nullptr;  ///< The value has left torch here, if it has.
  /// The value came back from there, or else went into a graph, here.
  const Value* reader = nullptr;
  bool is_label = false;     ///< The value is used as a target or an index, and not computed with.
  bool is_detached = false;  ///< The program has also called `detach` on it since the cut.
};

/// The common part of the detectors for weights that an optimizer holds, and that get no gradient.
/// Most such weights are frozen or unused on purpose, so only the kind of their cut shows a fault.
class StarvedWeights : public Detector {
 public:
  StarvedWeights(Inquiry& shared, FindingCode code) : Detector(shared), code_(code) {}

  void see_pass(const Pass& pass) final;
  void see_step(const OptimizerStep& step) final;
  Surveying needs() const final;

 protected:
  enum class Intent : std::uint8_t { Unrelated, Meant, Faulty };
  virtual Intent judge(const Route& route) = 0;
  /// The part of the stack of a cut whose innermost line is to blame.
  virtual Frames blamed_frames(Frames cut) const { return cut; }
  virtual Diagnosis explain(const Route& route, std::span<const WeightPtr> weights) = 0;

 private:
  struct Starving : Streak {
    std::uint64_t since = 0;
  };

  FindingCode code_;
  Streaks<WeightPtr, Starving> starving_;
  std::vector<std::pair<Diagnosis, WeightPtr>> if_still_starving_;
};

}  // namespace torchblame::detail
