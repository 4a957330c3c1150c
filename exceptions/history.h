#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>

namespace torchblame::detail {

/// Where a run of losses began to grow without coming back.
struct Divergence {
  std::size_t steps_ago;  ///< Counted from the last entry.
  double baseline;
  double latest;
};

std::optional<Divergence> find_divergence(std::span<const double> losses);

/// The latest losses as bars, with a cross for each that is not finite.
std::string sparkline(std::span<const double> losses);

/// One sentence that tells a diverging run from a sudden fault; empty without earlier losses.
std::string trend_text(std::span<const double> losses);

}  // namespace torchblame::detail
