#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "exceptions/fields.h"

namespace torchblame::detail {

/// Where a run of losses began to grow without coming back.
struct Divergence {
  std::int64_t steps_ago = 0;  ///< It is counted from the last loss.
  double baseline = 0;
  double latest = 0;
  TORCHBLAME_FIELDS(steps_ago, baseline, latest)
};

std::optional<Divergence> find_divergence(std::span<const double> losses);

/// The losses up to the last one that is finite.
std::span<const double> without_bad_tail(std::span<const double> losses);

}  // namespace torchblame::detail
