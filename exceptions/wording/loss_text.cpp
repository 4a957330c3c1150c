#include "exceptions/wording/loss_text.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <string_view>

#include "exceptions/report/history.h"
#include "exceptions/report/text.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kSparklineLength = 32;

}  // namespace

std::string sparkline(std::span<const double> losses) {
  static constexpr std::array<std::string_view, 8> kBars{"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  losses = losses.last(std::min(losses.size(), kSparklineLength));
  const auto height = [](double loss) { return std::asinh(loss); };  // A log scale with a sign.
  double low = std::numeric_limits<double>::infinity();
  double high = -low;
  for (const double loss : losses) {
    if (!std::isfinite(loss)) continue;
    low = std::min(low, height(loss));
    high = std::max(high, height(loss));
  }
  std::string line;
  for (const double loss : losses) {
    if (std::isfinite(loss)) {
      const double share = high > low ? (height(loss) - low) / (high - low) : 0;
      line += kBars.at(static_cast<std::size_t>(std::lround(share * (kBars.size() - 1))));
    } else {
      line += "×";
    }
  }
  return line;
}

std::string trend_text(std::span<const double> losses, const Evidence& evidence) {
  const auto run = without_bad_tail(losses);
  if (run.empty() || losses.size() < 2) return {};
  if (const auto rise = find_divergence(losses)) {
    return fmt::format("{} from {} to {} in {}", rise->latest > 0 ? "rose" : "fell",
                       number_text(rise->before), number_text(rise->latest),
                       counted(rise->steps, "step"));
  }
  const auto since = static_cast<std::int64_t>(losses.size() - run.size());
  // A loss that has behaved says nothing about an error that is not about values.
  if (since == 0 && (evidence.error || evidence.death) && !evidence.birth && !evidence.growth)
    return {};
  if (since == 0) return fmt::format("the latest is {}", number_text(run.back()));
  if (since > 1) return fmt::format("{} steps earlier it was {}", since, number_text(run.back()));
  return fmt::format(
      "{}it was {} one step earlier",
      evidence.knows_weights && !evidence.growth && was_steady_to_the_end(losses) ? "sudden: " : "",
      number_text(run.back()));
}

std::string stored_trend_text(std::span<const double> losses) {
  const auto run = without_bad_tail(losses);
  if (run.empty() || losses.size() < 2) return {};
  if (const auto growth = find_divergence(losses)) {
    return fmt::format("diverging for {}: from about {} to {}", counted(growth->steps_ago, "step"),
                       number_text(growth->baseline), number_text(growth->latest));
  }
  const auto since = static_cast<std::int64_t>(losses.size() - run.size());
  if (since == 0) return fmt::format("the latest is {}", number_text(run.back()));
  return fmt::format("sudden: {} {} earlier", number_text(run.back()),
                     since == 1 ? "one step" : counted(since, "step"));
}

}  // namespace torchblame::detail
