#include "anomaly/session/gradients.h"

#include <algorithm>
#include <utility>

#include "anomaly/base/frontend.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/base/thread_state.h"
#include "anomaly/nonfinite/collectives.h"
#include "anomaly/nonfinite/marks.h"
#include "anomaly/tensors/tensors.h"
#include "anomaly/tensors/weak_view.h"

namespace torchblame::detail {
namespace {

using WeakLeaves = std::vector<std::pair<WeakView, WeakView>>;

struct OwnLeaves : WeakLeaves {};

// A device's nodes run on an engine thread, which cannot tell who called backward.
struct EngineThreadLeaves : WeakLeaves {};

// FSDP moves gradients from the graph's leaves to its sharded parameters, which are of a tensor
// subclass. With one rank, no collective shows where they have gone.
void add_sharded_parameters(Gradients& gradients) {
  for (at::Tensor& parameter : parameters_in(frontend().state())) {
    if (!parameter.key_set().has(c10::DispatchKey::Python)) continue;
    note_sharded_weights();
    gradients.values.push_back(parameter.grad());
    gradients.weights.push_back(std::move(parameter));
  }
}

std::vector<std::optional<WeakView>> first_parts_of(std::span<const at::Tensor> tensors) {
  std::vector<std::optional<WeakView>> views;
  views.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    auto& view = views.emplace_back();
    if (const auto memory = memory_of(tensor)) {
      view.emplace(*memory);
    } else if (std::vector<WeakView> parts = weak_views_of(tensor); !parts.empty()) {
      view = std::move(parts.front());
    }
  }
  return views;
}

std::vector<at::Tensor> lock_each(std::span<const std::optional<WeakView>> views) {
  std::vector<at::Tensor> tensors;
  for (const auto& view : views) tensors.push_back(view ? view->lock() : at::Tensor());
  return tensors;
}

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

WeakGradients::WeakGradients(const Gradients& gradients)
    : weights_(first_parts_of(gradients.weights)), values_(first_parts_of(gradients.values)) {}

Gradients WeakGradients::lock() const {
  Gradients gradients;
  gradients.weights = lock_each(weights_);
  gradients.values = lock_each(values_);
  return gradients;
}

Gradients gather_gradients(std::span<const at::Tensor> leaves,
                           std::span<const at::Tensor> results) {
  Gradients gradients;
  bool have_moved = false;
  for (const at::Tensor& leaf : leaves) {
    gradients.weights.push_back(leaf);
    gradients.values.push_back(leaf.grad());
    have_moved |= !leaf.grad().defined();
  }
  for (LeafGradient& nested : take_nested_leaves()) {
    gradients.weights.push_back(std::move(nested.leaf));
    gradients.values.push_back(std::move(nested.gradient));
  }
  std::vector<at::Tensor> shards = has_peers() ? take_reduced_shards() : std::vector<at::Tensor>();
  if (have_moved && shards.empty()) add_sharded_parameters(gradients);
  std::ranges::copy(results, std::back_inserter(gradients.values));
  std::ranges::move(shards, std::back_inserter(gradients.values));
  return gradients;
}

Gradients marked_gradients(std::span<const at::Tensor> weights) {
  Gradients marked;
  const auto add_if_marked = [&](const at::Tensor& weight, const at::Tensor& part) {
    const auto memory = memory_of(part);
    if (memory && marks_in(memory->region).kinds() != 0) {
      marked.weights.push_back(weight);
      marked.values.push_back(part);
    }
    return memory.has_value();
  };
  for (const at::Tensor& weight : weights) {
    if (add_if_marked(weight, weight.grad())) continue;
    for (const at::Tensor& part : unwrapped(weight.grad())) add_if_marked(weight, part);
  }
  return marked;
}

}  // namespace torchblame::detail
