#pragma once

// Tells a run whose weights are blowing up from a healthy one.

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "exceptions/report/facts.h"

namespace torchblame::detail {

/// The sizes of one weight at one call of `backward`. A size that is not known is NaN.
struct SizeSample {
  std::int64_t call = 0;
  float weight = 0;
  float gradient = 0;
  float rate = 0;  ///< This is the learning rate of the step that followed.
};

/// The first sample of a weight, and then its latest ones.
using SizeHistory = std::vector<SizeSample>;

/// What the history shows to have set the growth off.
enum class Trigger : std::uint8_t {
  Unknown,
  Rate,        ///< Ordinary steps of an optimizer were large enough to explain the growth.
  RaisedRate,  ///< The steps were that large once the learning rate had risen.
  Spike,       ///< One gradient was far larger than those before it.
};

/// Weights that have grown out of bounds. The figures are those of the one that leads.
struct WeightGrowth {
  std::size_t leader = 0;  ///< This is its position among the histories.
  std::optional<Name> name;
  bool has_grown_first = false;  ///< If not, others began with it, and it has only grown most.
  std::int64_t grown = 0;
  std::int64_t total = 0;
  /// The weight still had its old size at this call of `backward`.
  std::optional<std::int64_t> since;
  double from = 0;
  double to = 0;
  Trigger trigger = Trigger::Unknown;
  double usual = 0;  ///< The rate or the gradient that `trigger` is about was this before,
  double then = 0;   ///< and this as the growth began.
  TORCHBLAME_FIELDS(leader, name, has_grown_first, grown, total, since, from, to, trigger, usual,
                    then)
};

/// Says whether the run is diverging. Growth counts for less while the loss is falling, and for
/// more once that `has_exploded`.
std::optional<WeightGrowth> find_growth(std::span<const SizeHistory> weights,
                                        std::span<const double> losses, bool has_exploded = false);

}  // namespace torchblame::detail
