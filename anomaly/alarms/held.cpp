#include "anomaly/alarms/held.h"

#include <algorithm>
#include <atomic>
#include <list>
#include <utility>

#include "anomaly/alarms/alarms.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/record/node_trace.h"

namespace torchblame::detail {
namespace {

using BadSteps = std::list<BadStep>;

struct HeldAlarms {
  BadSteps steps;
};

std::atomic<bool> any_held{false};

[[maybe_unused]] const bool drops_parents_alarms = on_fork([] {
  if (any_held.exchange(false)) abandon(*Locked<HeldAlarms>());
});

bool is_own(const BadStep& step) {
  return step.thread == std::this_thread::get_id();
}

void conclude(const BadStep& step, Outcome outcome) {
  Policy& policy = *step.policy;
  std::atomic<int>& in_a_row = policy.bad_calls(step.is_of_backward());
  int bad_calls = step.calls;
  if (outcome != Outcome::Withheld && outcome != Outcome::SkippedByScaler) {
    in_a_row = 0;
  } else if (++in_a_row >= kMaxDroppedSteps) {
    outcome = Outcome::NeverRecovered;
    bad_calls = in_a_row.exchange(0);
  }
  Harm harm = step.harm_with(outcome);
  if (is_forgiven(outcome)) return log_once(policy, harm, Channel::LogWarning);
  harm.facts.bad_calls = bad_calls;
  if (outcome == Outcome::ReachedOptimizer || outcome == Outcome::NextBackward)
    harm.deadline = current_context();
  sound_alarm(policy, harm);
}

// A loop that rebinds its weights writes to none, so no audit sees their damage. Its pardon waits
// until the bad tensors are gone, as those of a sampler soon are.
std::optional<Outcome> unless_rebound(BadStep& step, std::optional<Outcome> outcome, bool is_end) {
  constexpr int kCallsAfterTest = 4;
  if (!outcome || !is_forgiven(*outcome)) return outcome;
  Rebound rebound = step.rebound();
  // The weights of a function that has returned are gone, however they ended.
  if (is_end && rebound == Rebound::None && step.had_adopted_bad_weight())
    rebound = Rebound::Adopted;
  std::atomic<bool>& has_recovered = step.policy->has_recovered_from_rebinding;
  if (rebound == Rebound::None) {
    if (step.has_trained_on_bad_weights || step.postponements > 0) has_recovered = true;
    return outcome;
  }
  const bool has_tested = *outcome != Outcome::MovedOn || step.conduct().has_tested;
  // A program that has tested the value may keep what it has rejected, and go on in good health.
  const bool has_gone_on = has_tested && step.postponements >= kCallsAfterTest;
  if (!has_gone_on && !is_end && ++step.postponements < kMaxDroppedSteps) return std::nullopt;
  if (rebound == Rebound::Proposed) return outcome;
  if (has_gone_on) has_recovered = true;
  return has_tested && has_recovered ? Outcome::TestedAndKept : Outcome::Rebound;
}

// The audit knows only of writes whose results were scanned.
bool has_spoiled_unseen(const BadStep& step, std::span<const at::Tensor> weights) {
  return step.harm.origin->how == HowBorn::Untraced &&
         std::ranges::any_of(inspect(weights, backward_reader()).bad,
                             [](const BadTensor& bad) { return (bad.kinds & kNaN) != 0; });
}

void take_blame(Harm& damage, const BadStep& step) {
  damage.origin = step.harm.origin;
  damage.clues = step.harm.clues;
  damage.batch = step.harm.batch;
  damage.facts.outcome = Outcome::ReachedState;
  if (step.is_of_backward()) damage.backward_call = step.harm.where;
}

// Some of the held alarms, taken out so that no lock is held while Python is asked about them.
// Those that are left go back, also if one is raised.
class Taken {
 public:
  template <class Matches>
  explicit Taken(Matches matches) {
    const Locked<HeldAlarms> held;
    for (auto each = held->steps.begin(); each != held->steps.end();) {
      const auto step = each++;
      if (matches(*step)) steps.splice(steps.end(), held->steps, step);
    }
  }

  ~Taken() {
    const Locked<HeldAlarms> held;
    held->steps.splice(held->steps.begin(), steps);
    any_held = !held->steps.empty();
  }

  Taken(const Taken&) = delete;
  Taken& operator=(const Taken&) = delete;

  // Ends each alarm that `judge` gives an outcome. One that is raised speaks for the others.
  template <class Judge>
  void conclude_each(Judge judge) {
    for (auto each = steps.begin(); each != steps.end();) {
      const std::optional<Outcome> outcome = judge(*each);
      if (!outcome) {
        ++each;
        continue;
      }
      const BadStep step = std::move(*each);
      each = steps.erase(each);
      if (!is_forgiven(*outcome)) {
        steps.clear();
        each = steps.end();
      }
      conclude(step, *outcome);
    }
  }

  BadSteps steps;
};

}  // namespace

bool is_any_alarm_held() {
  return any_held.load(std::memory_order_relaxed);
}

void hold(BadStep step) {
  Taken earlier([&](const BadStep& each) { return is_own(each) && each.policy == step.policy; });
  const auto goes_on = [&](const BadStep& each) {
    return each.is_of_backward() == step.is_of_backward() &&
           (!step.is_of_backward() || step.starts_from_gradients || each.shares_origin_with(step));
  };
  // A loss that was made from a bad result of `grad` now stands for it.
  std::erase_if(earlier.steps, [&](const BadStep& each) {
    if (each.is_of_backward() || !step.is_of_backward() || !each.has_origin(*step.harm.origin))
      return false;
    step.harm.clues = each.harm.clues;
    return true;
  });
  const auto same = std::ranges::find_if(earlier.steps, goes_on);
  if (same == earlier.steps.end()) {
    earlier.steps.push_back(std::move(step));
  } else if (!step.is_of_backward() && !same->has_spoiled_weights_of(step) &&
             same->conduct().has_tested) {
    const BadStep tested = std::exchange(*same, std::move(step));
    conclude(tested, Outcome::Withheld);
  } else {
    same->absorb(std::move(step));
  }
  earlier.conclude_each([&](const BadStep& each) {
    const bool is_hopeless = each.calls >= kMaxHeldCalls ||
                             std::ssize(earlier.steps) >= kMaxHeldCalls ||
                             (each.calls >= kMaxDroppedSteps && each.has_trained_on_bad_weights &&
                              each.conduct().has_tested);
    return is_hopeless ? std::optional(Outcome::NeverRecovered) : std::nullopt;
  });
}

void note_healthy_call(Policy& policy, bool is_backward) {
  policy.bad_grad_calls = 0;
  if (is_backward) policy.bad_backward_calls = 0;
  if (!is_any_alarm_held()) return;
  Taken([](const BadStep& each) {
    return is_own(each) && !each.is_of_backward();
  }).conclude_each([](BadStep& step) { return unless_rebound(step, Outcome::MovedOn, false); });
}

void carry_on_held(const Policy& policy, std::span<const at::Tensor> weights,
                   std::span<const at::Tensor> gradients) {
  if (!is_any_alarm_held()) return;
  Taken earlier([&](const BadStep& each) {
    return is_own(each) && each.policy.get() == &policy && each.is_of_backward();
  });
  for (BadStep& step : earlier.steps) step.carry_on(weights, gradients);
}

void review_held(Deadline deadline, const Policy* policy, bool has_failed) {
  if (!is_any_alarm_held()) return;
  Taken due([&](const BadStep& each) {
    return (policy == nullptr || each.policy.get() == policy) &&
           (deadline == Deadline::End ||
            (is_own(each) && (deadline == Deadline::EndOfThread || each.is_of_backward())));
  });
  due.conclude_each([&](BadStep& step) {
    Conduct conduct = step.conduct();
    if (has_failed) conduct.has_tested = conduct.has_read = false;
    if (!step.is_of_backward()) {
      const Outcome untested = step.postponements > 0 ? Outcome::MovedOn : Outcome::End;
      return unless_rebound(step, conduct.has_tested ? Outcome::Withheld : untested, true);
    }
    const auto outcome =
        unless_rebound(step, judge_conduct(conduct, deadline), deadline != Deadline::NextBackward);
    // A loop that tests and drops each step, but clears nothing, would never come to an end.
    return !outcome && conduct.has_tested && step.calls >= kMaxDroppedSteps &&
                   !conduct.has_optimizer
               ? std::optional(Outcome::NeverRecovered)
               : outcome;
  });
}

bool raise_if_step_is_unsafe(std::span<const at::Tensor> weights, const Origin* bad_gradient) {
  if (!is_any_alarm_held()) return false;
  Taken concerned([&](const BadStep& each) {
    return bad_gradient != nullptr ? each.has_origin(*bad_gradient) : each.is_of_backward();
  });
  bool has_objected = false;
  concerned.conclude_each([&](const BadStep& step) -> std::optional<Outcome> {
    if (bad_gradient == nullptr && (step.had_bad_gradients() || !step.concerns_any(weights) ||
                                    has_replaced_gradients(step.conduct())))
      return std::nullopt;
    has_objected = true;
    return Outcome::ReachedOptimizer;
  });
  return has_objected;
}

void note_finite_step(std::span<const at::Tensor> weights, bool has_seen_loss) {
  if (!is_any_alarm_held()) return;
  Taken([](const BadStep& each) {
    return each.is_of_backward();
  }).conclude_each([&](const BadStep& step) -> std::optional<Outcome> {
    if (!step.concerns_any(weights)) return std::nullopt;
    if (has_spoiled_unseen(step, weights)) return Outcome::ReachedState;
    const Conduct conduct = step.conduct();
    if (step.had_bad_gradients() || has_seen_loss ||
        (conduct.has_tested && !conduct.has_changed_weights))
      return Outcome::LeftFinite;
    return has_replaced_gradients(conduct) ? Outcome::Replaced : Outcome::ReachedOptimizer;
  });
}

std::vector<at::Tensor> weights_of_held() {
  std::vector<at::Tensor> weights;
  if (!is_any_alarm_held()) return weights;
  const Taken all([](const BadStep&) { return true; });
  for (const BadStep& step : all.steps)
    std::ranges::move(step.intact_weights(), std::back_inserter(weights));
  return weights;
}

void merge_held_into(Harm& damage) {
  if (!is_any_alarm_held()) return;
  Taken behind([&](const BadStep& each) { return each.has_origin(*damage.origin); });
  if (behind.steps.empty()) return;
  mark_reported(*damage.origin);
  take_blame(damage, behind.steps.front());
  behind.steps.clear();
}

void blame_held_for(Harm& damage) {
  if (!is_any_alarm_held()) return;
  const Taken behind([&](const BadStep& each) { return each.has_origin(*damage.origin); });
  if (!behind.steps.empty()) take_blame(damage, behind.steps.front());
}

}  // namespace torchblame::detail
