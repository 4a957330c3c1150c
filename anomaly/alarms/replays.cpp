#include "anomaly/alarms/replays.h"

#include <algorithm>
#include <atomic>
#include <utility>
#include <vector>

#include "anomaly/alarms/alarms.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/nonfinite/collectives.h"
#include "anomaly/record/node_trace.h"

namespace torchblame::detail {
namespace {

struct CapturedStep {
  Ticket losses;
  Ticket gradients;
  Harm harm;
};

struct CapturedSteps : std::vector<std::shared_ptr<CapturedStep>> {};

std::atomic<bool> any_captured{false};
std::atomic<bool> has_replayed{false};
std::atomic<int> replays{0};  // There have been this many since their scans were last read.

Ticket capture_scan_of(std::span<const at::Tensor> tensors) {
  std::vector<at::Tensor> parts;
  for (const at::Tensor& tensor : tensors)
    std::ranges::move(unwrapped(tensor), std::back_inserter(parts));
  std::vector<Memory> memories;
  for (const at::Tensor& part : parts) {
    if (const auto memory = memory_of(part); memory && memory->is_floating() && !memory->on_cpu())
      memories.push_back(*memory);
  }
  return memories.empty() ? 0 : accelerator().capture_scan(memories);
}

const OpInfo& graph_op() {
  static const OpInfo& op = pseudo_op("a CUDA graph");
  return op;
}

void deliver_bad_replay(Policy& policy, Harm harm, Kinds in_loss, Kinds in_gradients) {
  harm.facts = in_loss != 0 ? HarmFacts{Harmed::Loss, FoundAt::BackwardEntry, in_loss}
                            : HarmFacts{Harmed::Gradient, FoundAt::Accumulation, in_gradients};
  harm.origin = make_origin(kNaN, HowBorn::Replayed, &graph_op(), harm.where);
  harm.batch = "";  // Nothing tells which replay it was.
  const bool are_damaged =
      std::ranges::any_of(inspect(lock_living(harm.weights), graph_op()).bad,
                          [](const BadTensor& bad) { return (bad.kinds & kNaN) != 0; });
  // A program that steps outside the graph may still drop the step, and its optimizer is watched.
  if (are_damaged || (!policy.holds_alarms && policy.options.max_skips == 0))
    return sound_alarm(policy, harm);
  log_once(policy, harm, Channel::LogWarning);
}

}  // namespace

void watch_in_graph(std::span<const at::Tensor> losses, std::span<const at::Tensor> gradients,
                    std::span<const at::Tensor> weights) {
  auto step = std::make_shared<CapturedStep>(
      CapturedStep{capture_scan_of(losses), capture_scan_of(gradients)});
  step->harm.where = current_context();
  step->harm.where.batch = nullptr;
  step->harm.add_weights(weights);
  const Locked<CapturedSteps> steps;
  std::erase_if(*steps, [](const auto& each) {
    return std::ranges::none_of(each->harm.weights,
                                [](const WeakView& weight) { return is_alive(weight.storage()); });
  });
  steps->push_back(std::move(step));
  any_captured = true;
}

void deliver_from_replays(Policy& policy, bool has_waited) {
  constexpr int kReplaysForOneWait = 32;
  if (!any_captured.load(std::memory_order_relaxed) || accelerator().is_capturing_anywhere())
    return;
  // Each rank must learn of a bad replay at the same one, so with peers some replays are waited
  // for.
  if (has_peers() && !has_waited) {
    if (replays < kReplaysForOneWait) return;
    accelerator().collect_checks(true);
  }
  replays = 0;
  const CapturedSteps steps = *Locked<CapturedSteps>();
  for (const auto& step : steps) {
    const Kinds in_loss = accelerator().take_captured(step->losses);
    const Kinds in_gradients = accelerator().take_captured(step->gradients);
    if (in_loss != 0 || in_gradients != 0)
      deliver_bad_replay(policy, step->harm, in_loss, in_gradients);
  }
}

OriginPtr born_in_replay() {
  return make_origin(kNaN, HowBorn::Replayed, &graph_op(), current_context());
}

void note_replay() {
  ++replays;
  has_replayed = any_captured.load(std::memory_order_relaxed);
}

bool take_has_replayed() {
  return has_replayed.load(std::memory_order_relaxed) && has_replayed.exchange(false);
}

}  // namespace torchblame::detail
