#include "anomaly/alarms/loss_scaling.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "anomaly/base/per_thread.h"
#include "anomaly/explain/births.h"
#include "anomaly/nonfinite/inspect.h"
#include "anomaly/tensors/weak_view.h"
#include "exceptions/rules/causes.h"

namespace torchblame::detail {
namespace {

// A scaler cannot recover once its scale is this small, or from what is no overflow.
constexpr double kHopelessScale = 1.0 / 64;
constexpr int kHopelessSteps = 5;
constexpr int kHopelessStepsWithoutOverflow = 10;
constexpr std::size_t kMaxScaledLosses = 64;

std::int64_t updates_of(const c10::VariableVersion& version) {
  return version.enabled() ? version.current_version() : 0;
}

struct ScaledLoss {
  // These two identify the node of the product, as each thread numbers its nodes.
  std::uint64_t thread;
  std::uint64_t sequence;
  std::uint64_t height;
  std::vector<at::Tensor> parts;  // These alias a scalar loss, and have no graph.
};

struct Scaler {
  WeakView scale;
  c10::VariableVersion version;
  std::int64_t updates_when_used = 0;
  std::int64_t updates_when_bad = 0;
  int bad_steps = 0;
  std::vector<ScaledLoss> losses;
  bool has_lost_track = false;  // The scaler has scaled something unlisted since its last update.
};

struct Scalers {
  std::vector<Scaler> latest_last;

  Scaler& use(const at::Tensor& scale) {
    std::erase_if(latest_last, [](const Scaler& each) { return !is_alive(each.scale.storage()); });
    const auto own = std::ranges::find_if(latest_last, [&](const Scaler& each) {
      return each.scale.storage().refers_to(storage_of(scale));
    });
    if (own == latest_last.end()) {
      return latest_last.emplace_back(
          Scaler{WeakView(*memory_of(scale)), scale.unsafeGetTensorImpl()->version_counter()});
    }
    std::rotate(own, own + 1, latest_last.end());
    return latest_last.back();
  }
};

// Takes those that `roots` come from. A loop may scale a loss, and then drop it.
std::vector<ScaledLoss> take_behind(Edges roots, std::vector<ScaledLoss>& scaled, bool keeps) {
  std::vector<ScaledLoss> found;
  if (scaled.empty()) return found;
  const std::uint64_t lowest = std::ranges::min_element(scaled, {}, &ScaledLoss::height)->height;
  each_node_above(roots, lowest, [&](const NodePtr& node) {
    std::erase_if(scaled, [&](const ScaledLoss& each) {
      if (each.thread != node->thread_id() || each.sequence != node->sequence_nr()) return false;
      found.push_back(each);
      return !keeps;
    });
  });
  return found;
}

}  // namespace

bool ScalerStep::has_ended() const {
  return updates_of(version) != updates;
}

void note_scaled_loss(const at::Tensor& loss, const at::Tensor& scaled, const at::Tensor& scale) {
  if (!memory_of(scale)) return;
  Scaler& scaler = per_thread<Scalers>().use(scale);
  if (std::exchange(scaler.updates_when_used, updates_of(scaler.version)) !=
      updates_of(scaler.version)) {
    scaler.losses.clear();
    scaler.has_lost_track = false;
  }
  const NodePtr& node = scaled.grad_fn();
  if (!node || scaler.losses.size() == kMaxScaledLosses) {
    scaler.has_lost_track = true;
    return;
  }
  // A subclass that calls `super().scale` is heard twice.
  if (!scaler.losses.empty() && scaler.losses.back().sequence == node->sequence_nr()) return;
  scaler.losses.push_back({node->thread_id(), node->sequence_nr(), node->topological_nr()});
  for (const at::Tensor& part : is_scalar(loss) ? unwrapped(loss) : std::vector<at::Tensor>()) {
    if (memory_of(part)) scaler.losses.back().parts.push_back(part.tensor_data());
  }
}

LossScaling find_loss_scaling(Edges roots, bool keeps_graph, bool starts_from_gradients) {
  LossScaling found;
  for (Scaler& scaler : per_thread<Scalers>().latest_last) {
    const at::Tensor scale = scaler.scale.lock();
    if (!scale.defined() || updates_of(scaler.version) != scaler.updates_when_used) continue;
    const std::vector<ScaledLoss> behind = take_behind(roots, scaler.losses, keeps_graph);
    if (!behind.empty() || starts_from_gradients || scaler.has_lost_track) {
      found.scale = scale;
      found.step = {scaler.version, scaler.updates_when_used};
    }
    for (const ScaledLoss& each : behind)
      std::ranges::copy(each.parts, std::back_inserter(found.losses));
    if (!behind.empty()) break;
  }
  return found;
}

bool is_overflow_routine(const at::Tensor& scale) {
  const Scaler& scaler = per_thread<Scalers>().use(scale);
  return scaler.bad_steps < kHopelessSteps - 1 ||
         updates_of(scaler.version) - scaler.updates_when_bad > 1;
}

std::optional<int> count_bad_scaled_step(const at::Tensor& scale, const Origin& origin) {
  Scaler& scaler = per_thread<Scalers>().use(scale);
  const std::int64_t gap = updates_of(scaler.version) -
                           std::exchange(scaler.updates_when_bad, updates_of(scaler.version));
  if (gap == 1) {
    ++scaler.bad_steps;
  } else if (gap != 0 || scaler.bad_steps == 0) {  // With no gap, this step has been counted.
    scaler.bad_steps = 1;
  }
  if (scaler.bad_steps < kHopelessSteps) return std::nullopt;
  const auto cause = cause_of(origin);
  const bool is_hopeless =
      inspect({&scale, 1}, backward_reader()).scalars[0].value_or(1) < kHopelessScale ||
      (scaler.bad_steps >= kHopelessStepsWithoutOverflow && cause && !is_overflow(*cause));
  return is_hopeless ? std::optional(std::exchange(scaler.bad_steps, 0)) : std::nullopt;
}

}  // namespace torchblame::detail
