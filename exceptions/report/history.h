#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "exceptions/report/fields.h"

namespace torchblame::detail {

/// Where a run of losses began to grow without coming back.
struct Divergence {
  std::int64_t steps_ago = 0;  ///< This is counted from the last loss.
  double baseline = 0;         ///< Earlier losses were typically this large.
  double latest = 0;
  double before = 0;       ///< This was the last loss before the growth.
  std::int64_t steps = 0;  ///< The loss took this many from there to the latest one that is finite.
  TORCHBLAME_FIELDS(steps_ago, baseline, latest, before, steps)
};

/// A loss that was far larger than those before it, and than the first of its run.
struct Spike {
  std::int64_t backward_call = 0;
  double loss = 0;
  double usual = 0;
  std::vector<std::string> samples;  ///< These are the first dataset indices of its batch.
  std::int64_t unlisted_samples = 0;
  TORCHBLAME_FIELDS(backward_call, loss, usual, samples, unlisted_samples)
};

/// A loss that has left the size with which its run began, and has not come back.
struct Explosion {
  Spike onset;
  double peak = 0;
  std::int64_t calls = 0;
  TORCHBLAME_FIELDS(onset, peak, calls)
};

/// A median of the latest magnitudes, because some losses cross zero.
double typical_size(std::span<const double> losses);

std::optional<Divergence> find_divergence(std::span<const double> losses);

/// The losses up to the last one that is finite.
std::span<const double> without_bad_tail(std::span<const double> losses);

/// True if the last finite loss was not far larger than those before it.
bool was_steady_to_the_end(std::span<const double> losses);

}  // namespace torchblame::detail
