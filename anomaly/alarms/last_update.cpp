#include "anomaly/alarms/last_update.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "anomaly/alarms/alarms.h"
#include "anomaly/alarms/audit.h"
#include "anomaly/alarms/deliver.h"
#include "anomaly/alarms/held.h"
#include "anomaly/alarms/queued.h"
#include "anomaly/alarms/rebinding.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/base/thread_state.h"
#include "anomaly/explain/make_report.h"
#include "anomaly/findings/program.h"
#include "anomaly/nonfinite/looks.h"
#include "anomaly/record/node_trace.h"
#include "anomaly/tensors/storages.h"

namespace torchblame::detail {
namespace {

struct LastCall {
  Rebinding rebinding;
  int searches_left = 0;  // A program may compute with NaNs for a long time after its last call.
  std::optional<Harm> harm;
  WeakStorage harmed;  // The harm does not count while this weight lives and is finite.
};

// Its parts must be used, and die, outside the lock.
LastCall exchange_last_call(LastCall call) {
  std::swap(*Locked<LastCall>(), call);
  return call;
}

bool is_unreported(const Origin& origin) {
  return origin.blamed().reported_in == kNeverReported;
}

void look_for_rebound_nan(LastCall& call) {
  const auto is_new_nan = [](const LivingValue& value) {
    const Origin& birth = value.origin->blamed();
    return value.kind == kNaN && birth.how == HowBorn::Computed && !birth.has_reached_backward;
  };
  Rebinding search = call.rebinding;
  for (const UpdatedWeight& updated : search.find(is_new_nan)) {
    // A NaN that is born after the update is in a statistic of the weight.
    if (updated.value.origin->blamed().context.tick > updated.tick) continue;
    Harm& harm = call.harm.emplace(Harm{.facts = {Harmed::Parameter, FoundAt::Write, kNaN},
                                        .named = updated.value.storage,
                                        .origin = updated.value.origin,
                                        .where = current_context(),
                                        .writer = updated.op});
    harm.where.live = updated.trace;
    harm.facts.outcome = Outcome::Rebound;
    harm.add_losses();
    call.harmed = updated.old_weight;
    return;
  }
}

bool is_tested_for_nan(const OriginPtr& origin) {
  return std::ranges::any_of(looks_at({&origin, 1}), [](const Look& look) {
    return look.is_at_marks && look.way != Look::Way::Read && look.tells_nan;
  });
}

}  // namespace

void note_last_call(std::span<const at::Tensor> weights, std::span<const at::Tensor> gradients) {
  constexpr int kMaxSearches = 64;
  LastCall call;
  // A program that has an optimizer steps in place, and each of its steps is audited.
  if (total_progress().optimizer_steps == 0) {
    std::vector<WeakView> views;
    for (const at::Tensor& weight : weights)
      std::ranges::move(weak_views_of(weight), std::back_inserter(views));
    call = {Rebinding(views, gradients), kMaxSearches};
  }
  exchange_last_call(std::move(call));
}

void note_nan_result(const OpInfo& op, const at::Tensor& tensor, bool is_in_place) {
  if (is_in_place) return announce_damage(tensor);
  if (!may_be_update(op) || is_any_alarm_held() || !active_policy()) return;
  LastCall call = exchange_last_call({});
  if (!call.harm && call.searches_left > 0) {
    --call.searches_left;
    look_for_rebound_nan(call);
  }
  exchange_last_call(std::move(call));
}

void announce_damage(const at::Tensor& tensor) {
  const auto policy = active_policy();
  if (!policy || !policy->is_of_run) return;
  const std::optional<Suspect> suspect = suspect_nan_in(storage_of(tensor));
  // Any other NaN may be in memory that has yet to be initialised.
  if (!suspect || (suspect->origin->blamed().how != HowBorn::Computed && !is_any_alarm_held()) ||
      !is_news(*policy, Channel::Announce, std::to_string(suspect->line)))
    return;
  const Nested unobserved(thread_state().unobserved_depth);
  const bool is_leaf = Locked<LastCall>()->rebinding.has_weight(storage_of(tensor));
  std::optional<Harm> harm = damage_to_weight(*suspect, tensor, is_leaf);
  if (!harm || is_optimizer_recovering() || program().may_mend_weights()) return;
  blame_held_for(*harm);
  harm->facts.is_first_write = true;
  exchange_last_call({.harm = harm, .harmed = suspect->storage});
  deliver(make_report(explain_harm(*harm)), Channel::Announce);
}

void deliver_last_update() {
  const auto policy = active_policy();
  LastCall call = exchange_last_call({});
  if (!policy) return;
  if (!call.harm) look_for_rebound_nan(call);
  if (!call.harm || !is_unreported(*call.harm->origin)) return;
  const auto is_damage = [&](const LivingValue& value) {
    return value.kind == kNaN && value.storage.id() == call.harmed.id();
  };
  if (is_alive(call.harmed) && std::ranges::none_of(living_values(), is_damage)) return;
  // A program that has tested a tensor which is gone has rejected that.
  const bool is_rejected = !call.harm->facts.is_first_write && !is_alive(call.harm->named) &&
                           is_tested_for_nan(call.harm->origin);
  if (!is_rejected) sound_alarm(*policy, *call.harm);
}

}  // namespace torchblame::detail
