#include "anomaly/alarms/rebinding.h"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "anomaly/autograd/node_trace.h"
#include "anomaly/journal/journal.h"
#include "anomaly/makers/record.h"
#include "anomaly/tensors/storages.h"
#include "exceptions/shared_state.h"
#include "exceptions/text.h"

namespace torchblame::detail {
namespace {

struct LastCall : Rebinding {};

// A tensor has been computed from a weight, and has as many elements.
struct FromWeight {
  std::size_t weight;
  std::int64_t size;
  const Making* update = nullptr;  // It is null until something has been added to the weight.
};

using FromWeights = std::unordered_map<const void*, FromWeight>;

bool is_update(const OpInfo& op) {
  return is_one_of(op.stem, {"add", "sub", "rsub", "addcdiv", "addcmul", "lerp"});
}

void follow(const Making& making, FromWeights& known) {
  std::optional<FromWeight> result;
  for (const Glimpse& operand : making.operands()) {
    const auto found = known.find(operand.storage);
    if (found != known.end() && (!result || !result->update) &&
        found->second.size == c10::multiply_integers(making.result.form.shape()))
      result = found->second;
  }
  if (result && !result->update && is_update(*making.op)) result->update = &making;
  if (result) {
    known.insert_or_assign(making.result.storage, *result);
  } else if (making.act == Act::Makes || making.act == Act::Fills) {
    known.erase(making.result.storage);
  }
}

}  // namespace

Rebinding::Rebinding(std::span<const WeakView> weights) : makings_(making_count()) {
  for (const WeakView& each : weights) weights_.push_back({each.storage(), each.numel()});
}

std::span<const UpdatedWeight> Rebinding::find(
    const std::function<bool(const LivingValue&)>& is_sought) {
  end_journal();
  std::vector<LivingValue> values = living_values();
  std::erase_if(values, std::not_fn(is_sought));
  const auto id_of_value = [](const LivingValue& value) { return value.storage.id(); };
  std::erase_if(found_, [&](const UpdatedWeight& each) {
    return std::ranges::count(values, each.value.storage.id(), id_of_value) == 0;
  });
  if (values.empty() || !found_.empty()) return found_;

  std::vector<Making> makings = known_makings();
  std::erase_if(makings,
                [&](const Making& each) { return each.number <= makings_ || !each.sets_values(); });
  std::ranges::sort(makings, {}, &Making::number);
  FromWeights known;
  for (std::size_t i = 0; i < weights_.size(); ++i)
    known.emplace(weights_[i].storage.last_address(), FromWeight{i, weights_[i].size});
  for (const Making& making : makings) follow(making, known);
  for (const LivingValue& value : values) {
    const auto found = known.find(value.storage.last_address());
    if (found == known.end() || found->second.update == nullptr) continue;
    const auto& [weight, size, update] = found->second;
    if (weights_[weight].storage.id() != value.storage.id())
      found_.push_back({value, weights_[weight].storage, update->op, update->trace});
  }
  return found_;
}

void note_weights_of_last_call(std::span<const at::Tensor> weights) {
  std::vector<WeakView> views;
  for (const at::Tensor& weight : weights)
    std::ranges::move(weak_views_of(weight), std::back_inserter(views));
  LastCall call{Rebinding(views)};
  std::swap(*Locked<LastCall>(), call);
}

std::optional<Harm> take_harm_of_last_update() {
  LastCall call;
  std::swap(*Locked<LastCall>(), call);
  const auto is_new_nan = [](const LivingValue& value) {
    const Origin& birth = value.origin->blamed();
    return value.kind == kNaN && birth.how == HowBorn::Computed && !birth.has_reached_backward &&
           birth.reported_in == kNeverReported;
  };
  for (const UpdatedWeight& updated : call.find(is_new_nan)) {
    if (is_alive(updated.old_weight)) continue;
    Harm harm{.facts = {Harmed::Parameter, FoundAt::Write, kNaN},
              .named = updated.value.storage,
              .origin = updated.value.origin,
              .where = current_context(),
              .writer = updated.update};
    harm.where.live = updated.updated_at;
    harm.facts.outcome = Outcome::Rebound;
    harm.add_losses();
    return harm;
  }
  return std::nullopt;
}

}  // namespace torchblame::detail
