#include "anomaly/nonfinite/collectives.h"

#include <atomic>
#include <deque>
#include <utility>

#include "anomaly/base/shared_state.h"
#include "anomaly/base/switches.h"
#include "anomaly/nonfinite/marks.h"
#include "anomaly/ops/bounds.h"
#include "anomaly/record/node_trace.h"
#include "anomaly/tensors/tensors.h"
#include "anomaly/tensors/weak_view.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxShards = 4096;
constexpr std::size_t kMaxSent = 64;

struct Shards {
  std::vector<WeakView> reduced;
};

struct Sent {
  Origins origins;
  std::uint64_t tick;
  std::int64_t backward_calls;
};

struct SentGradients : std::deque<Sent> {};

std::atomic<bool> any_collective{false};
std::atomic<bool> any_exchange_of_operands{false};
std::atomic<std::int64_t> exchanged{0};

// A norm of all gradients brings back to a rank what it has put into another's shard.
OriginPtr sent_in_pass_before(const Context& context) {
  Origins origins;
  for (const Locked<SentGradients> all; const Sent& sent : *all) {
    if (sent.backward_calls == context.backward_calls && sent.tick < context.tick)
      origins.offer(sent.origins);
  }
  const OriginPtr best = origins.best();
  return best && is_of_this_run(*best) ? best : nullptr;
}

}  // namespace

Origins origins_after_collective(Origins sent, const OpInfo& op, const Context& context) {
  // A sum makes NaN of Infs.
  if (!sent[kNaN]) sent[kNaN] = sent.best(kInfs);
  if (!sent[kNaN]) sent[kNaN] = sent_in_pass_before(context);
  for (const NonFinite kind : kEachKind) {
    if (!sent[kind]) sent[kind] = make_origin(kind, HowBorn::Received, &op, context);
  }
  return sent;
}

void note_collective(const Call& call) {
  any_collective = true;
  const Context context = current_context();
  Origins sent;
  for (const Operand& operand : call.operands) {
    const auto memory = memory_of(*operand.tensor);
    if (!memory) continue;
    exchanged += memory->impl->numel();
    if (is_sent(call, operand)) sent.offer(marks_in(memory->region));
    if (memory->is_floating() && memory->impl->numel() > 1 && !call.op.is(Math::Broadcast) &&
        (!context.in_backward || call.op.has(kShards)))
      any_exchange_of_operands = true;
  }
  // The marks of an op that is scanned later may be those of values that are gone.
  if (call.op.has(kShards) && !call.touches_device() && !is_cpu_journaled())
    note_sent_gradients(sent, context);
  const Origins origins = origins_after_collective(sent, call.op, context);
  for (const Operand& target : call.operands) {
    const auto memory = target.argument == 0 ? memory_of(*target.tensor) : std::nullopt;
    if (memory) forget_bound(memory->region.storage);
    if (!memory || !memory->is_floating()) continue;
    expect_collective(memory->region, origins);
    // A program may wait for an asynchronous one only in its optimizer's step.
    if (context.in_backward && call.op.has(kShards) && call.number("async_op") != 1.0) {
      const Locked<Shards> shards;
      if (shards->reduced.size() < kMaxShards) shards->reduced.emplace_back(*memory);
    }
  }
}

bool has_peers() {
  return any_collective.load(std::memory_order_relaxed);
}

bool computes_with_peers() {
  return any_exchange_of_operands.load(std::memory_order_relaxed);
}

void note_sharded_weights() {
  any_exchange_of_operands = true;
}

std::int64_t values_exchanged() {
  return exchanged;
}

void note_sent_gradients(const Origins& origins, const Context& context) {
  if (origins.kinds() == 0 || !context.in_backward) return;
  const Locked<SentGradients> all;
  all->push_back({origins, context.tick, context.backward_calls});
  if (all->size() > kMaxSent) all->pop_front();
}

Origins sent_gradients(std::uint64_t since, std::uint64_t until) {
  Origins origins;
  for (const Locked<SentGradients> all; const Sent& sent : *all) {
    if (since < sent.tick && sent.tick < until) origins.offer(sent.origins);
  }
  return origins;
}

std::vector<at::Tensor> take_reduced_shards() {
  const auto reduced = std::exchange(Locked<Shards>()->reduced, {});
  return lock_living(reduced);
}

}  // namespace torchblame::detail
