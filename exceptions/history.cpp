#include "exceptions/history.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <string_view>
#include <vector>

#include "exceptions/text.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kBaselineWindow = 16;
constexpr std::size_t kSparklineLength = 32;
constexpr double kOnsetFactor = 5;
constexpr double kDivergedFactor = 100;

bool is_finite(double value) {
  return std::isfinite(value);
}

std::span<const double> without_bad_tail(std::span<const double> losses) {
  while (!losses.empty() && !is_finite(losses.back())) losses = losses.first(losses.size() - 1);
  return losses;
}

// A median of magnitudes, because some losses cross zero.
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

}  // namespace

std::optional<Divergence> find_divergence(std::span<const double> losses) {
  const auto run = without_bad_tail(losses);
  // One large loss is a spike, so the growth must hold for two steps.
  for (std::size_t onset = 1; onset + 2 <= run.size(); ++onset) {
    const double baseline = typical_size(run.first(onset));
    const auto stays_high = [&](double loss) {
      return !is_finite(loss) || std::abs(loss) > kOnsetFactor * baseline;
    };
    if (baseline > 0 && std::abs(run.back()) > kDivergedFactor * baseline &&
        std::ranges::all_of(run.subspan(onset), stays_high)) {
      return Divergence{losses.size() - 1 - onset, baseline, run.back()};
    }
  }
  return std::nullopt;
}

std::string sparkline(std::span<const double> losses) {
  static constexpr std::array<std::string_view, 8> kBars{"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  losses = losses.last(std::min(losses.size(), kSparklineLength));
  const auto height = [](double loss) { return std::asinh(loss); };  // A log scale with a sign.
  double low = std::numeric_limits<double>::infinity();
  double high = -low;
  for (const double loss : losses) {
    if (!is_finite(loss)) continue;
    low = std::min(low, height(loss));
    high = std::max(high, height(loss));
  }
  std::string line;
  for (const double loss : losses) {
    if (is_finite(loss)) {
      const double share = high > low ? (height(loss) - low) / (high - low) : 0;
      line += kBars.at(static_cast<std::size_t>(std::lround(share * (kBars.size() - 1))));
    } else {
      line += "×";
    }
  }
  return line;
}

std::string trend_text(std::span<const double> losses) {
  const auto run = without_bad_tail(losses);
  if (run.empty() || losses.size() < 2) return {};
  if (const auto growth = find_divergence(losses)) {
    return fmt::format("diverging for {}: from about {} to {}",
                       counted(static_cast<std::int64_t>(growth->steps_ago), "step"),
                       number_text(growth->baseline), number_text(growth->latest));
  }
  const auto since = static_cast<std::int64_t>(losses.size() - run.size());
  if (since == 0) return fmt::format("sudden: still {}", number_text(run.back()));
  return fmt::format("sudden: {} {} earlier", number_text(run.back()),
                     since == 1 ? "one step" : counted(since, "step"));
}

}  // namespace torchblame::detail
