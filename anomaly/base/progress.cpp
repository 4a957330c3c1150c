#include "anomaly/base/progress.h"

#include <algorithm>
#include <deque>
#include <list>

#include "exceptions/shared_state.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxCallSites = 16;
constexpr std::size_t kMaxLosses = 256;

struct History {
  std::uint64_t call_site;
  std::deque<double> losses;
};

struct Histories {
  std::list<History> latest_first;
};

}  // namespace

Progress& progress() {
  return immortal<Progress>();
}

void record_loss(std::uint64_t call_site, double loss) {
  const Locked<Histories> histories;
  std::list<History>& all = histories->latest_first;
  if (const auto own = std::ranges::find(all, call_site, &History::call_site); own != all.end()) {
    all.splice(all.begin(), all, own);
  } else {
    all.push_front({call_site, {}});
    if (all.size() > kMaxCallSites) all.pop_back();
  }
  std::deque<double>& losses = all.front().losses;
  losses.push_back(loss);
  if (losses.size() > kMaxLosses) losses.pop_front();
}

std::vector<double> latest_losses() {
  const Locked<Histories> histories;
  if (histories->latest_first.empty()) return {};
  const std::deque<double>& losses = histories->latest_first.front().losses;
  return {losses.begin(), losses.end()};
}

void forget_losses() {
  Locked<Histories>()->latest_first.clear();
}

}  // namespace torchblame::detail
