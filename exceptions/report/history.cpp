#include "exceptions/report/history.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace torchblame::detail {
namespace {

constexpr std::size_t kBaselineWindow = 16;
constexpr double kOnsetFactor = 5;
constexpr double kDivergedFactor = 100;

bool is_finite(double value) {
  return std::isfinite(value);
}

}  // namespace

double typical_size(std::span<const double> losses) {
  std::vector<double> sizes;
  for (const double loss : losses.last(std::min(losses.size(), kBaselineWindow))) {
    if (is_finite(loss)) sizes.push_back(std::abs(loss));
  }
  if (sizes.empty()) return 0;
  const auto middle = sizes.begin() + static_cast<std::ptrdiff_t>(sizes.size() / 2);
  std::ranges::nth_element(sizes, middle);
  return *middle;
}

std::span<const double> without_bad_tail(std::span<const double> losses) {
  while (!losses.empty() && !is_finite(losses.back())) losses = losses.first(losses.size() - 1);
  return losses;
}

std::optional<Divergence> find_divergence(std::span<const double> losses) {
  const auto run = without_bad_tail(losses);
  // One large loss is a spike, so the growth must hold for two steps. The second may be a NaN.
  for (std::size_t onset = 1; onset < run.size() && onset + 2 <= losses.size(); ++onset) {
    const double baseline = typical_size(run.first(onset));
    const auto stays_high = [&](double loss) {
      return !is_finite(loss) || std::abs(loss) > kOnsetFactor * baseline;
    };
    if (baseline > 0 && std::abs(run.back()) > kDivergedFactor * baseline &&
        std::ranges::all_of(run.subspan(onset), stays_high)) {
      return Divergence{static_cast<std::int64_t>(losses.size() - 1 - onset), baseline, run.back(),
                        run[onset - 1], static_cast<std::int64_t>(run.size() - onset)};
    }
  }
  return std::nullopt;
}

bool was_steady_to_the_end(std::span<const double> losses) {
  const auto run = without_bad_tail(losses);
  return run.size() < 2 ||
         std::abs(run.back()) <= kOnsetFactor * typical_size(run.first(run.size() - 1));
}

}  // namespace torchblame::detail
