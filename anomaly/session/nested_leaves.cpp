#include "anomaly/session/nested_leaves.h"

#include <algorithm>
#include <utility>

#include "anomaly/base/thread_state.h"
#include "anomaly/tensors/weak_view.h"
#include "exceptions/shared_state.h"

namespace torchblame::detail {
namespace {

using WeakLeaves = std::vector<std::pair<WeakView, WeakView>>;

struct OwnLeaves : WeakLeaves {};

// A device's nodes run on an engine thread, which cannot tell who called backward.
struct EngineThreadLeaves : WeakLeaves {};

}  // namespace

void note_nested_leaves(std::span<const at::Tensor> leaves) {
  WeakLeaves fresh;
  for (const at::Tensor& leaf : leaves) {
    const std::vector<WeakView> own = weak_views_of(leaf);
    if (own.empty()) continue;
    for (WeakView& gradient : weak_views_of(leaf.grad()))
      fresh.emplace_back(own[0], std::move(gradient));
  }
  if (thread_state().backward_depth > 0) {
    std::ranges::move(fresh, std::back_inserter(per_thread<OwnLeaves>()));
  } else {
    std::ranges::move(fresh, std::back_inserter(*Locked<EngineThreadLeaves>()));
  }
}

std::vector<LeafGradient> take_nested_leaves() {
  WeakLeaves all = std::exchange(per_thread<OwnLeaves>(), {});
  std::ranges::move(std::exchange(*Locked<EngineThreadLeaves>(), {}), std::back_inserter(all));
  std::vector<LeafGradient> living;
  for (const auto& [leaf, gradient] : all) {
    LeafGradient pair{leaf.lock(), gradient.lock()};
    if (pair.leaf.defined() && pair.gradient.defined()) living.push_back(std::move(pair));
  }
  return living;
}

}  // namespace torchblame::detail
