#include "anomaly/findings/stray_weights.h"

#include <unordered_set>
#include <utility>

#include "anomaly/findings/describe.h"

namespace torchblame::detail {

void StrayWeights::see_pass(const Pass& pass) {
  for (const WeightPtr& weight : pass.reached) {
    if (weight->is_optimised) continue;
    strays_.see(weight, {{}, false, weight->reached_at}).is_reached = true;
  }
}

void StrayWeights::see_step() {
  for (auto& [weight, stray] : strays_)
    stray.steps += std::exchange(stray.is_reached, false) ? 1 : 0;
  strays_.end_step([](const WeightPtr& weight, const Stray& stray) {
    return weight->is_optimised || !is_alive(weight->view.storage()) ||
           weight->writes->last > stray.since;
  });
}

std::vector<WeightPtr> StrayWeights::stray_for(int steps) const {
  std::vector<WeightPtr> weights;
  for (const auto& [weight, stray] : strays_) {
    if (stray.steps >= steps) weights.push_back(weight);
  }
  sort_weights(weights);
  return weights;
}

void drop_optimised(std::vector<WeightPtr>& weights) {
  const std::vector<const void*> all = program().optimised_storages();
  const std::unordered_set<const void*> optimised(all.begin(), all.end());
  std::erase_if(weights,
                [&](const WeightPtr& each) { return optimised.contains(each->storage()); });
}

}  // namespace torchblame::detail
