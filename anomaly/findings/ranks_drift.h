#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "anomaly/findings/detector.h"
#include "anomaly/findings/program.h"
#include "anomaly/nonfinite/host_copy.h"
#include "anomaly/record/collective_calls.h"

namespace torchblame::detail {

/// Compares one optimizer's weights, which `DistributedDataParallel` should keep equal, with those
/// of one other rank. Unlike a detector it outlives a survey, as all ranks must look at the very
/// same steps.
class RanksDrift {
 public:
  /// `steps` have been taken before this one.
  void see_step(std::int64_t steps, const OptimizerStep& step, Inquiry& inquiry);

  static constexpr std::size_t kMaxWeights = 64;

  /// Differences may cancel in one weighted sum by chance, but hardly in two.
  struct Sums {
    double by_cosine;
    double by_sine;
    double magnitudes;
  };

  /// This is sent as its bytes.
  struct Fingerprint {
    std::int64_t steps;
    GroupCalls calls;
    std::size_t weight_count;
    double rate;
    std::int64_t schedules;
    bool has_rewritten_gradient;
    std::array<Sums, kMaxWeights> weights;
  };

 private:
  struct Taken {
    Fingerprint print{};
    std::vector<HostCopy> copies;
    Trace rewriter;
  };

  void take(std::int64_t steps, const OptimizerStep& step);
  void share_arrived(const OptimizerStep& step);
  void compare(const OptimizerStep& step, Inquiry& inquiry);
  void report(const Taken& own, const Fingerprint& other, const Fingerprint& last_good,
              const OptimizerStep& step, Inquiry& inquiry) const;

  std::int64_t own_rank_ = 0;
  std::int64_t other_rank_ = 0;
  bool is_read_by_others_ = false;
  std::deque<Taken> taken_;
  std::int64_t latest_due_ = -1;
  std::int64_t compared_until_ = -1;
  bool is_over_ = false;
};

}  // namespace torchblame::detail
