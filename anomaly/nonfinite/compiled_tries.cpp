#include "anomaly/nonfinite/compiled_tries.h"

#include <algorithm>
#include <utility>

#include "anomaly/base/progress.h"
#include "anomaly/nonfinite/deferred/rerun.h"
#include "anomaly/nonfinite/marks.h"

namespace torchblame::detail {
namespace {

using Clock = std::chrono::steady_clock;

// A NaN that is new in this step has its line already, and spoils each graph that it goes through.
bool reads_suspect_nan(const CompiledCall& call) {
  return std::ranges::any_of(call.operands(), [](const KeptInput* input) {
    const OriginPtr nan = input->view.storage() ? marks_in(input->view.region())[kNaN] : nullptr;
    return nan && nan->op != nullptr && is_unexpected(*nan);
  });
}

// Healthy graphs return masks or overflows in every step, and running those again must stay cheap.
bool may_try(const KeptGraph::Tries& tries) {
  constexpr int kFreeTries = 3;
  constexpr std::chrono::milliseconds kFreeTime{500};
  return tries.count < kFreeTries || tries.spent < kFreeTime || Clock::now() >= tries.not_before;
}

void count_try(KeptGraph::Tries& tries, Clock::time_point began) {
  constexpr int kPauses = 100;
  const Clock::duration taken = Clock::now() - began;
  tries = {tries.count + 1, tries.spent + taken, began + (kPauses * taken)};
}

void remember_culprit(KeptGraph::Tries& tries, const Repetition& repetition, std::uint64_t began) {
  Origins all;
  for (const Origins& each : repetition.origins) all.offer(each);
  if (all.kinds() == 0) return;
  const Origin& blamed = all.best()->blamed();
  tries.is_literal = blamed.how == HowBorn::Literal;
  if (blamed.context.tick <= began || (blamed.how != HowBorn::Computed && !tries.is_literal))
    return;
  tries.culprit = blamed.op;
  tries.culprit_context = blamed.context;
  tries.culprit_context.batch = nullptr;
}

// A fault that recurs may be raised only after many steps, as when a scaler gives up.
Repetition guess_from(const KeptGraph::Tries& tries, const CompiledCall& call, Kinds kinds) {
  Repetition guess{.end = SecondRunEnd::TooOften};
  if (tries.culprit == nullptr) return guess;
  Context context = tries.culprit_context;
  context.step = call.context.step;
  context.second_run = guess.end;
  Origins origins;
  for (const NonFinite kind : kEachKind) {
    if ((kinds & kind) == 0) continue;
    auto origin = make_origin(kind, tries.is_literal ? HowBorn::Literal : HowBorn::Computed,
                              tries.culprit, context);
    origin->doubt = std::make_shared<Doubt>(Doubt{.may_be_older = true});
    origins[kind] = std::move(origin);
  }
  guess.origins.assign(call.result_positions.size(), origins);
  return guess;
}

}  // namespace

Repetition repeat_finished_call(const Call& call) {
  const CompiledCall& compiled = *call.compiled;
  if (reads_suspect_nan(compiled)) return {};
  const Unnoticed unnoticed;
  std::vector<FirstResult> first;
  Kinds pattern = 0;
  for (const Operand& result : call.results) {
    const auto memory = memory_of(*result.tensor);
    const bool is_readable = memory && memory->on_cpu() && memory->is_floating();
    first.push_back(is_readable ? FirstResult{*result.tensor, scan_memory(*memory).kinds}
                                : FirstResult());
    pattern |= first.back().kinds.value_or(0);
  }
  KeptGraph::Tries& tries =
      compiled.graph->tries.at(pattern + (compiled.forward ? kAllKinds + 1 : 0));
  if (!may_try(tries)) return guess_from(tries, compiled, pattern);
  const std::uint64_t tick = latest_tick();
  const Clock::time_point began = Clock::now();
  Repetition repetition = repeat_call(compiled, living_operands(compiled), first);
  count_try(tries, began);
  remember_culprit(tries, repetition, tick);
  return repetition;
}

}  // namespace torchblame::detail
