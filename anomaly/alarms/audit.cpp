#include "anomaly/alarms/audit.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "anomaly/alarms/held.h"
#include "anomaly/base/frontend.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/nonfinite/call_probe.h"
#include "anomaly/nonfinite/marks.h"
#include "anomaly/tensors/weak_view.h"

namespace torchblame::detail {
namespace {

// To list all state costs more than a pass through a small part of it, such as one expert. So a
// line whose values an audit has found in no state, as it finds a mask, is audited again only as
// often as that costs little on average.
class InnocentLines {
 public:
  bool may_skip_audit(std::span<const std::uint64_t> lines) {
    return std::ranges::all_of(lines, [&](auto line) { return lines_.contains(line); }) &&
           audits_to_skip_-- > 0;
  }

  void learn(std::span<const Suspect> suspects, const std::unordered_set<const Suspect*>& in_state,
             std::int64_t state_size) {
    constexpr std::size_t kMaxLines = 4096;
    constexpr std::int64_t kTensorsListedForEachCall = 16;
    audits_to_skip_ = state_size / kTensorsListedForEachCall;
    if (lines_.size() > kMaxLines) lines_.clear();
    for (const Suspect& suspect : suspects) lines_.insert(suspect.line);
    for (const Suspect* suspect : in_state) lines_.erase(suspect->line);
  }

 private:
  std::unordered_set<std::uint64_t> lines_;
  std::int64_t audits_to_skip_ = 0;
};

bool is_harm(const Suspect& suspect, TensorRole role) {
  const HowBorn how = suspect.origin->blamed().how;
  if (role == TensorRole::OptimizerState) return true;
  // A parameter that is made or loaded with log-probabilities is meant to have their -inf.
  if (role == TensorRole::Parameter) {
    return suspect.kind == kNaN ||
           (suspect.write && (suspect.kind == kPosInf || !suspect.write->op->only_copies()));
  }
  if (suspect.origin->holder.id() == suspect.storage.id()) return false;
  // A buffer may hold missing values, but not statistics that were computed from them.
  return suspect.kind == kNaN && how != HowBorn::Literal &&
         (how == HowBorn::Computed || (suspect.write && !suspect.write->op->only_copies()));
}

struct Hit {
  const Suspect* suspect;
  TensorRole role;
};

struct FirstDamage {};  // Its lock guards `Origin::first_damaged`.

// Damage that spreads is no news. It is if it is written anew to a storage that had been restored.
bool is_known_damage(const Origin& origin, const Inspection& inspection,
                     std::span<const Hit> hits) {
  const Locked<FirstDamage> lock;
  const StorageId damaged = origin.blamed().first_damaged.id();
  if (damaged == nullptr) return was_just_reported(origin);
  return std::ranges::none_of(inspection.bad, [&](const BadTensor& bad) {
    const Suspect& suspect = *hits[bad.index].suspect;
    return suspect.write && suspect.storage.id() == damaged;
  });
}

Harm harm_of(const Hit& hit, const BadTensor& bad, std::size_t count) {
  static constexpr std::array kSubjects{Harmed::Parameter, Harmed::Buffer, Harmed::OptimizerState};
  const Suspect& suspect = *hit.suspect;
  Harm harm = harm_of(bad, kSubjects.at(static_cast<std::size_t>(hit.role)), FoundAt::Audit);
  harm.named = suspect.storage;
  harm.origin = suspect.origin;
  if (hit.role != TensorRole::Buffer) harm.add_losses();
  harm.facts.damaged_tensors = static_cast<std::int64_t>(count);
  if (suspect.write) {
    harm.where = suspect.write->context;
    harm.facts.found_at = FoundAt::Write;
    harm.writer = suspect.write->op;
  }
  return harm;
}

std::vector<StateTensor> known_state() {
  std::vector<StateTensor> state = frontend().state();
  for (at::Tensor& weight : weights_of_held())
    state.push_back({std::move(weight), TensorRole::Parameter});
  return state;
}

const OpInfo& auditor() {
  static const OpInfo& reader = pseudo_op("the audit");
  return reader;
}

}  // namespace

std::optional<Harm> damage_to_weight(const Suspect& suspect, const at::Tensor& written,
                                     bool is_leaf) {
  const auto is_that_weight = [&](const StateTensor& each) {
    return each.role == TensorRole::Parameter &&
           std::ranges::any_of(unwrapped(each.tensor), [&](const at::Tensor& part) {
             return suspect.storage.refers_to(storage_of(part));
           });
  };
  is_leaf |= is_parameter(written) || (suspect.write && suspect.write->parameter);
  if (!is_leaf && std::ranges::none_of(known_state(), is_that_weight)) return std::nullopt;
  const Inspection inspection = inspect({&written, 1}, auditor());
  const Hit hit{&suspect, TensorRole::Parameter};
  if (inspection.bad.empty() || is_known_damage(*suspect.origin, inspection, {&hit, 1}))
    return std::nullopt;
  return harm_of(hit, inspection.bad.front(), 1);
}

std::optional<Harm> audit_state(bool is_due) {
  const std::vector<std::uint64_t> lines = lines_of_suspects();
  if (!is_due && !lines.empty() && Locked<InnocentLines>()->may_skip_audit(lines))
    return std::nullopt;
  const std::vector<Suspect> suspects = take_suspects();
  if (suspects.empty()) return std::nullopt;
  std::unordered_multimap<const void*, const Suspect*> by_storage;
  std::vector<StateTensor> state = known_state();
  for (const Suspect& suspect : suspects) {
    by_storage.emplace(suspect.storage.last_address(), &suspect);
    if (suspect.write && suspect.write->parameter) {
      state.push_back({suspect.write->parameter->lock(), TensorRole::Parameter});
    }
  }
  std::unordered_set<const Suspect*> in_state;
  std::vector<Hit> hits;
  std::vector<at::Tensor> tensors;
  for (const StateTensor& owned : state) {
    for (const at::Tensor& part : unwrapped(owned.tensor)) {
      for (auto [match, end] = by_storage.equal_range(storage_of(part)); match != end; ++match) {
        if (!match->second->storage.refers_to(storage_of(part))) continue;
        in_state.insert(match->second);
        if (!is_harm(*match->second, owned.role)) continue;
        hits.push_back({match->second, owned.role});
        tensors.push_back(part);
      }
    }
  }
  Locked<InnocentLines>()->learn(suspects, in_state, std::ssize(state));
  // Marks say what was written. The values say whether it is still there.
  Inspection inspection = inspect(tensors, auditor());
  std::erase_if(inspection.bad, [&](const BadTensor& bad) {
    return (bad.kinds & hits[bad.index].suspect->kind) == 0;
  });
  if (inspection.bad.empty()) return std::nullopt;
  const auto origin_of = [&](const BadTensor& each) { return hits[each.index].suspect->origin; };
  const BadTensor& worst = *std::ranges::min_element(
      inspection.bad, [](const auto& a, const auto& b) { return is_likelier(*a, *b); }, origin_of);
  const bool is_known = is_known_damage(*origin_of(worst), inspection, hits);
  for (const BadTensor& bad : inspection.bad) {
    const Locked<FirstDamage> lock;
    WeakStorage& first = origin_of(bad)->blamed().first_damaged;
    if (!first) first = weak_storage_of(bad.part);
  }
  if (is_known) return std::nullopt;
  mark_reported(inspection);
  std::unordered_set<const void*> damaged;
  for (const BadTensor& bad : inspection.bad) {
    if (hits[bad.index].role == hits[worst.index].role) damaged.insert(storage_of(bad.part));
  }
  return harm_of(hits[worst.index], worst, damaged.size());
}

}  // namespace torchblame::detail
