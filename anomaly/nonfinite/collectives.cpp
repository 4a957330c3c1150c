#include "anomaly/nonfinite/collectives.h"

#include <atomic>
#include <utility>

#include "anomaly/base/shared_state.h"
#include "anomaly/nonfinite/marks.h"
#include "anomaly/ops/bounds.h"
#include "anomaly/record/node_trace.h"
#include "anomaly/tensors/tensors.h"
#include "anomaly/tensors/weak_view.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxShards = 4096;

struct Shards {
  std::vector<WeakView> reduced;
};

std::atomic<bool> any_collective{false};

}  // namespace

Origins origins_after_collective(Origins sent, const OpInfo& op, const Context& context) {
  // A sum makes NaN of Infs.
  if (!sent[kNaN]) sent[kNaN] = sent.best(kInfs);
  for (const NonFinite kind : kEachKind) {
    if (!sent[kind]) sent[kind] = make_origin(kind, HowBorn::Received, &op, context);
  }
  return sent;
}

void note_collective(const Call& call) {
  any_collective = true;
  Origins sent;
  for (const Operand& operand : call.operands) {
    if (operand.argument == 0 && !call.op.has(kSendsTarget)) continue;
    if (const auto memory = memory_of(*operand.tensor)) sent.offer(marks_in(memory->region));
  }
  const Context context = current_context();
  const Origins origins = origins_after_collective(sent, call.op, context);
  for (const Operand& target : call.operands) {
    const auto memory = target.argument == 0 ? memory_of(*target.tensor) : std::nullopt;
    if (memory) forget_bound(memory->region.storage);
    if (!memory || !memory->is_floating()) continue;
    expect_collective(memory->region, origins);
    if (context.in_backward && call.op.has(kShards)) {
      const Locked<Shards> shards;
      if (shards->reduced.size() < kMaxShards) shards->reduced.emplace_back(*memory);
    }
  }
}

bool has_peers() {
  return any_collective.load(std::memory_order_relaxed);
}

std::vector<at::Tensor> take_reduced_shards() {
  const auto reduced = std::exchange(Locked<Shards>()->reduced, {});
  return lock_living(reduced);
}

}  // namespace torchblame::detail
