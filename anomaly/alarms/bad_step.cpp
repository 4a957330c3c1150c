#include "anomaly/alarms/bad_step.h"

#include <algorithm>
#include <string_view>
#include <unordered_set>
#include <utility>

#include "anomaly/base/frontend.h"
#include "anomaly/findings/program.h"
#include "anomaly/nonfinite/looks.h"
#include "anomaly/nonfinite/marks.h"
#include "anomaly/record/writes.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxOrigins = 64;
constexpr std::int64_t kDigestedBytes = 4096;

// A write through `.data` counts no version, so only the values can show that a step was taken. The
// start of each weight is enough for that. A GPU's are not read, and so seem unchanged.
std::optional<std::size_t> digest_of(const WeakView& view) {
  const at::Tensor weight = view.lock();
  const auto memory = memory_of(weight);
  if (!memory || !memory->on_cpu() || is_renormed(view.storage())) return std::nullopt;
  const auto size =
      static_cast<std::size_t>(std::min(memory->region.end - memory->region.begin, kDigestedBytes));
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(memory->layout.data), size});
}

// torch also tests values for its own ends: to print them, to scale a loss, and in derivatives.
// When it clips gradients, it tests them only if the program has asked for that.
bool is_programs_look(const Stack& stack) {
  return !stack.empty() && (stack.back().owner != Owner::Framework ||
                            stack.back().file.ends_with("/nn/utils/clip_grad.py"));
}

GradientsNow state_of(std::span<const at::Tensor> gradients) {
  if (!inspect(gradients, backward_reader()).bad.empty()) return GradientsNow::Bad;
  // A GPU's are taken for cleared only once they have been freed.
  const bool are_zero = std::ranges::all_of(gradients, [](const at::Tensor& gradient) {
    const auto memory = memory_of(gradient);
    return !memory || (memory->on_cpu() && scan_memory(*memory).peak == 0);
  });
  return are_zero ? GradientsNow::Cleared : GradientsNow::Finite;
}

std::unordered_set<StorageId> storages_of(std::span<const WeakView> views) {
  std::unordered_set<StorageId> storages;
  for (const WeakView& view : views) storages.insert(view.storage().id());
  return storages;
}

bool is_among(const std::unordered_set<StorageId>& storages, const at::Tensor& weight) {
  return std::ranges::any_of(unwrapped(weight), [&](const at::Tensor& part) {
    return storages.contains(id_of(storage_of(part)));
  });
}

// A weight may hold -inf as a mask.
bool is_intact(const WeakView& weight) {
  return (marks_in(weight.region()).kinds() & (kNaN | kPosInf)) == 0;
}

void add_unknown(std::vector<WeakView>& views, std::vector<WeakView> more) {
  std::erase_if(views, [](const WeakView& each) { return !is_alive(each.storage()); });
  const auto known = storages_of(views);
  for (WeakView& view : more) {
    if (!known.contains(view.storage().id())) views.push_back(std::move(view));
  }
}

}  // namespace

BadStep::BadStep(std::shared_ptr<Policy> policy, Harm harm, std::uint64_t since,
                 std::uint64_t entered_at)
    : policy(std::move(policy)),
      harm(std::move(harm)),
      since_(since),
      entered_at_(entered_at),
      origins_{this->harm.origin},
      latest_weights_(this->harm.weights) {
  std::ranges::transform(this->harm.weights, std::back_inserter(digests_), digest_of);
  if (!this->harm.batch) this->harm.batch = frontend().batch_summary();
}

void BadStep::add_gradients(std::span<const at::Tensor> gradients, const Inspection& inspection,
                            std::uint64_t left_at) {
  left_at_ = left_at;
  std::ranges::copy_if(harm.weights, std::back_inserter(intact_weights_), is_intact);
  for (const at::Tensor& gradient : gradients) {
    std::ranges::move(weak_views_of(gradient), std::back_inserter(gradients_));
  }
  const std::size_t first_gradient = inspection.scalars.size() - gradients.size();
  std::vector<at::Tensor> bad_gradients;
  for (const BadTensor& bad : inspection.bad) {
    if (bad.index >= first_gradient) bad_gradients.push_back(bad.part);
    had_bad_gradients_ |= bad.index >= first_gradient;
    for (const NonFinite kind : kEachKind) {
      if (bad.origins[kind] && !has_origin(*bad.origins[kind]))
        origins_.push_back(bad.origins[kind]);
    }
  }
  rebinding_ = Rebinding(harm.weights, bad_gradients);
  if (bad_gradients.empty()) finite_rebinding_ = Rebinding(harm.weights, gradients);
}

void BadStep::absorb(BadStep later) {
  ++calls;
  postponements = 0;
  if (has_spoiled_weights_of(later)) {
    has_trained_on_bad_weights = true;
    latest_weights_ = std::move(later.latest_weights_);
  }
  if (later.had_bad_gradients_) rebinding_ = std::move(later.rebinding_);
  had_bad_gradients_ |= later.had_bad_gradients_;
  for (OriginPtr& origin : later.origins_) {
    if (!has_origin(*origin)) origins_.push_back(std::move(origin));
  }
  if (origins_.size() > kMaxOrigins)
    origins_.erase(origins_.begin() + 1, origins_.end() - (kMaxOrigins - 1));
  add_unknown(gradients_, std::move(later.gradients_));
}

void BadStep::carry_on(std::span<const at::Tensor> weights, std::span<const at::Tensor> gradients) {
  const auto known = storages_of(harm.weights);
  for (const at::Tensor& weight : weights) {
    for (const WeakView& view : weak_views_of(weight)) {
      if (known.contains(view.storage().id())) continue;
      harm.weights.push_back(view);
      digests_.push_back(digest_of(view));
      if (is_intact(view)) intact_weights_.push_back(view);
    }
  }
  std::vector<WeakView> views;
  for (const at::Tensor& gradient : gradients)
    std::ranges::move(weak_views_of(gradient), std::back_inserter(views));
  add_unknown(gradients_, std::move(views));
}

bool BadStep::has_origin(const Origin& origin) const {
  return std::ranges::any_of(
      origins_, [&](const OriginPtr& each) { return &each->blamed() == &origin.blamed(); });
}

bool BadStep::shares_origin_with(const BadStep& other) const {
  return std::ranges::any_of(other.origins_,
                             [&](const OriginPtr& each) { return has_origin(*each); });
}

bool BadStep::concerns_any(std::span<const at::Tensor> weights) const {
  const auto own = storages_of(harm.weights);
  // FSDP's graphs hold other tensors than its optimizers do, and those have been freed.
  if (own.empty()) return true;
  return std::ranges::any_of(weights, [&](const at::Tensor& each) { return is_among(own, each); });
}

void BadStep::add_looks(Conduct& conduct) const {
  for (const Look& look : looks_at(origins_)) {
    // Before backward a model tests its own activations, and only a test of the loss is about the
    // step.
    if (look.tick < (look.at_scalar ? since_ : entered_at_)) continue;
    const Stack stack = look.trace.resolve(Naming::LinesOnly);
    if (look.way != Look::Way::Repair && !is_programs_look(stack)) continue;
    if (look.way == Look::Way::Read) {
      conduct.has_read = true;
      if (!conduct.has_tested_for_nan &&
          program().tests_value(stack, harm.facts.kinds).value_or(false))
        conduct.has_tested = conduct.has_tested_for_nan = true;
    } else {
      conduct.has_tested = true;
      conduct.has_tested_for_nan |= look.tells_nan;
      conduct.has_repaired_in_backward |= entered_at_ < look.tick && look.tick < left_at_;
    }
  }
}

// A weight that has been freed has not been stepped, unless its update has taken its place.
bool BadStep::has_changed_weights() const {
  if (!had_bad_gradients_ && finite_rebinding_.has_replaced_parameter()) return true;
  std::unordered_set<StorageId> changed;
  for (std::size_t i = 0; i < digests_.size(); ++i) {
    const auto now = digest_of(harm.weights[i]);
    if (now && now != digests_[i]) changed.insert(harm.weights[i].storage().id());
  }
  if (changed.empty() || !frontend().has_optimizer()) return !changed.empty();
  // A leaf that is no parameter is then an input, whose buffer the next batch may have filled.
  return std::ranges::any_of(frontend().state(), [&](const StateTensor& each) {
    return each.role == TensorRole::Parameter && is_among(changed, each.tensor);
  });
}

Conduct BadStep::conduct() const {
  Conduct conduct{.had_bad_gradients = had_bad_gradients_,
                  .gradients = state_of(lock_living(gradients_)),
                  .has_scaler_skipped = had_bad_gradients_ && scaler_step.has_ended(),
                  .has_changed_weights = has_changed_weights(),
                  .has_optimizer = frontend().has_optimizer()};
  add_looks(conduct);
  // The rank at fault does the test, and tells the others only to drop the step.
  conduct.has_read |= harm.origin->blamed().how == HowBorn::Received;
  return conduct;
}

bool BadStep::has_spoiled_weights_of(const BadStep& later) const {
  // Each batch of an input with missing values is a new bad leaf too.
  if (harm.origin->blamed().how != HowBorn::Computed && intact_weights_.size() < digests_.size())
    return false;
  const auto known = storages_of(latest_weights_);
  return std::ranges::any_of(later.harm.weights, [&](const WeakView& weight) {
    const OriginPtr origin = marks_in(weight.region()).best();
    return origin && has_origin(*origin) && !known.contains(weight.storage().id());
  });
}

Rebound BadStep::rebound() {
  const auto updated =
      rebinding_.find([&](const LivingValue& value) { return has_origin(*value.origin); });
  if (has_trained_on_bad_weights) {
    const bool has_bad_weight = std::ranges::any_of(latest_weights_, [](const WeakView& each) {
      return is_alive(each.storage()) && !is_intact(each);
    });
    return has_bad_weight || !updated.empty() ? Rebound::Adopted : Rebound::None;
  }
  if (updated.empty()) return Rebound::None;
  const auto has_replaced = [](const UpdatedWeight& each) { return !is_alive(each.old_weight); };
  was_adopted_ = std::ranges::any_of(updated, has_replaced);
  return was_adopted_ ? Rebound::Adopted : Rebound::Proposed;
}

bool BadStep::had_adopted_bad_weight() const {
  return has_trained_on_bad_weights || was_adopted_ ||
         (rebinding_.has_replaced_weight() && !conduct().has_tested_for_nan);
}

// Clipping spreads a bad value to the gradients that other calls have made.
GradientsState BadStep::count_spoiled_gradients() const {
  std::vector<at::Tensor> gradients = lock_living(gradients_);
  std::vector<at::Tensor> of_all_models;
  for (const at::Tensor& parameter : parameters_in(frontend().state()))
    of_all_models.push_back(parameter.grad());
  for (const BadTensor& bad : inspect(of_all_models, backward_reader()).bad) {
    if (has_origin(*bad.origins.best())) gradients.push_back(bad.part);
  }
  return count_gradients(gradients, inspect(gradients, backward_reader()));
}

Harm BadStep::harm_with(Outcome outcome) const {
  Harm now = harm;
  now.facts.outcome = outcome;
  now.facts.gradients.reset();
  if (is_forgiven(outcome) || outcome == Outcome::Rebound) {
    now.weights.clear();
  } else if (is_of_backward()) {
    const std::vector<BadTensor> spoiled = inspect(lock_living(gradients_), backward_reader()).bad;
    if (!spoiled.empty())
      now.facts.gradients = has_shards ? GradientsState() : count_spoiled_gradients();
    now.facts.has_changed = now.facts.subject == Harmed::Gradient &&
                            std::ranges::count(spoiled, now.facts.kinds, &BadTensor::kinds) == 0;
  }
  return now;
}

}  // namespace torchblame::detail
