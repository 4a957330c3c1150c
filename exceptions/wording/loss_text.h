#pragma once

#include <span>
#include <string>

namespace torchblame::detail {

/// The latest losses as bars, with a cross for each that is not finite.
std::string sparkline(std::span<const double> losses);

/// One sentence that tells a diverging run from a sudden fault; empty without earlier losses.
std::string trend_text(std::span<const double> losses);

}  // namespace torchblame::detail
