#pragma once

#include <span>
#include <string>

#include "exceptions/report/evidence.h"

namespace torchblame::detail {

/// The latest losses as bars, with a cross for each that is not finite.
std::string sparkline(std::span<const double> losses);

/// What the losses show. It is empty if there are no earlier ones.
std::string trend_text(std::span<const double> losses, const Evidence& evidence);

/// The same for a stored report that has no `trend`, which must read as it did.
std::string stored_trend_text(std::span<const double> losses);

}  // namespace torchblame::detail
