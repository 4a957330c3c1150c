#include "anomaly/explain/harm.h"

#include <algorithm>
#include <functional>
#include <map>
#include <ranges>
#include <unordered_set>

#include "anomaly/base/losses.h"
#include "anomaly/base/progress.h"
#include "anomaly/base/thread_state.h"
#include "anomaly/explain/locate.h"
#include "anomaly/explain/make_report.h"
#include "anomaly/explain/run_state.h"
#include "anomaly/explain/sites.h"
#include "anomaly/nonfinite/weight_sizes.h"
#include "anomaly/record/node_trace.h"
#include "anomaly/tensors/tensors.h"

namespace torchblame::detail {
namespace {

// A deliberate Inf is no damage. One from outside is, if it is the very value that has done harm.
bool is_damage(const BadTensor& bad, const Origin& harmful) {
  const Origin& birth = bad.origins.best()->blamed();
  return (bad.kinds & kNaN) != 0 || birth.how == HowBorn::Computed ||
         (birth.how == HowBorn::Outside && &birth == &harmful.blamed());
}

// The leaves of a graph may be inputs, which no module or optimizer holds. A frozen parameter is no
// leaf, and may be the very one that is bad. Under FSDP the leaves are copies of the shards.
std::optional<WeightsState> state_of_weights(const Harm& harm) {
  std::vector<at::Tensor> weights = lock_living(harm.weights);
  const std::vector<at::Tensor> known =
      harm.weights.empty() ? std::vector<at::Tensor>() : parameters_in(frontend().state());
  const auto is_wrapped = [](const at::Tensor& each) {
    return !memory_of(each) && each.requires_grad();
  };
  std::unordered_set<const void*> listed;
  std::unordered_set<const void*> parameters;
  for (const at::Tensor& leaf : weights) listed.insert(storage_of(leaf));
  std::vector<at::Tensor> others;
  std::vector<at::Tensor> shards;
  for (const at::Tensor& parameter : known) {
    for (at::Tensor& part : unwrapped(parameter)) {
      parameters.insert(storage_of(part));
      if ((!parameter.requires_grad() || is_wrapped(parameter)) &&
          listed.insert(storage_of(part)).second)
        (parameter.requires_grad() ? shards : others).push_back(std::move(part));
    }
  }
  const auto is_known = [&](const at::Tensor& each) {
    return parameters.contains(storage_of(each));
  };
  // If no leaf can be a copy, the shards are those of another model.
  if (harm.has_freed_weights || weights.size() < harm.weights.size() ||
      !std::ranges::all_of(weights,
                           [&](const auto& each) { return memory_of(each) && is_known(each); }))
    std::ranges::move(shards, std::back_inserter(others));
  if (parameters.empty()) weights.clear();
  std::ranges::move(others, std::back_inserter(weights));
  if (weights.empty() && harm.unreadable_weights == 0) return std::nullopt;
  static const OpInfo& reader = pseudo_op("the report");
  WeightsState state{.total = std::ranges::count_if(weights, is_known) + harm.unreadable_weights,
                     .unreadable = harm.unreadable_weights};
  bool has_other_bad_leaf = false;
  for (const BadTensor& bad : inspect(weights, reader).bad) {
    if (!is_known(bad.part)) {
      has_other_bad_leaf = true;
    } else if (!is_damage(bad, *harm.origin)) {
      state.infinite += bad.origins.best()->blamed().how == HowBorn::Outside ? 1 : 0;
    } else if (++state.damaged == 1) {
      state.first_damaged = name_of(weak_storage_of(bad.part));
    }
  }
  if (state.damaged > 0) return state;
  // Such a leaf may be a cached activation, or a weight that the program updates by hand.
  if (has_other_bad_leaf) return std::nullopt;
  std::erase_if(weights, std::not_fn(is_known));
  state.largest = largest_in(weights);
  return state;
}

// An audit finds what is new, and a weight may have been bad as it was loaded.
std::int64_t count_damaged_weights(const Origin& harmful) {
  static const OpInfo& reader = pseudo_op("the report");
  std::unordered_set<const void*> damaged;
  for (const BadTensor& bad : inspect(parameters_in(frontend().state()), reader).bad) {
    if (is_damage(bad, harmful)) damaged.insert(storage_of(bad.part));
  }
  return std::ssize(damaged);
}

Diagnosis explain_hidden_birth(const Harm& harm) {
  Diagnosis diagnosis = start_diagnosis(ReportKind::NonFinite);
  blame_traced_line(diagnosis, *harm.traced_line, harm.where.live.resolve());
  diagnosis.evidence.birth =
      Birth{.way = BirthWay::BeforeCompiledCheck, .compiled = Compiled::Fused};
  return diagnosis;
}

}  // namespace

void Harm::add_weights(std::span<const at::Tensor> tensors) {
  for (const at::Tensor& tensor : tensors) {
    std::vector<WeakView> views = weak_views_of(tensor);
    if (tensor.is_mkldnn() || tensor.is_nested()) unreadable_weights += views.empty() ? 1 : 0;
    has_freed_weights |= views.empty();
    std::ranges::move(views, std::back_inserter(weights));
  }
}

void Harm::add_losses() {
  losses = latest_losses();
  backward_calls = run_progress().backward_calls;
}

Harm harm_of(const BadTensor& bad, Harmed subject, FoundAt found_at) {
  return {.facts = {subject, found_at, bad.kinds},
          .origin = bad.origins.best(),
          .where = current_context()};
}

GradientsState count_gradients(std::span<const at::Tensor> gradients, const Inspection& inspected) {
  std::map<std::pair<const void*, std::int64_t>, bool> are_spoiled;
  const auto state_of = [&](const at::Tensor& gradient) -> bool& {
    const auto memory = memory_of(gradient);
    return memory ? are_spoiled[{memory->region.storage, memory->region.begin}]
                  : are_spoiled[{gradient.unsafeGetTensorImpl(), 0}];
  };
  for (const at::Tensor& gradient : gradients) {
    if (gradient.defined()) state_of(gradient);
  }
  const std::size_t first = inspected.scalars.size() - gradients.size();
  for (const BadTensor& bad : inspected.bad) {
    if (bad.index >= first && gradients[bad.index - first].defined())
      state_of(gradients[bad.index - first]) = true;
  }
  // The gradient of an input is none that `zero_grad` clears.
  std::unordered_set<const void*> of_parameters;
  for (const at::Tensor& parameter : parameters_in(frontend().state())) {
    of_parameters.insert(parameter.grad().unsafeGetTensorImpl());
    for (const at::Tensor& part : unwrapped(parameter.grad())) {
      if (const auto memory = memory_of(part)) of_parameters.insert(memory->region.storage);
    }
  }
  if (!of_parameters.empty())
    std::erase_if(are_spoiled,
                  [&](const auto& each) { return !of_parameters.contains(each.first.first); });
  const std::int64_t spoiled = std::ranges::count(are_spoiled | std::views::values, true);
  // The bad ones may have been freed since they were scanned.
  return spoiled == 0 ? GradientsState() : GradientsState{true, spoiled, std::ssize(are_spoiled)};
}

Diagnosis explain_harm(const Harm& harm) {
  const Nested unobserved(thread_state().unobserved_depth);
  Diagnosis diagnosis =
      harm.origin_is_hidden ? explain_hidden_birth(harm) : explain_birth(*harm.origin, harm.clues);
  Evidence& evidence = diagnosis.evidence;
  evidence.harm = harm.facts;
  evidence.harm->name = name_of(harm.named);
  if (diagnosis.is_remote()) return diagnosis;
  const bool is_left_unwritten =
      evidence.birth->way == BirthWay::Uninitialised && harm.writer == harm.origin->op;
  if (!harm.origin_is_hidden && !is_left_unwritten) {
    diagnosis.relate(Relation::Harm,
                     harm.traced_line != nullptr
                         ? blame_compiled(*harm.traced_line, harm.where.live.resolve())
                         : place_of(harm.where));
  }
  diagnosis.show_own_line(harm.where.live.resolve());
  if (harm.backward_call) diagnosis.relate(Relation::BackwardCall, place_of(*harm.backward_call));
  if (harm.deadline) diagnosis.relate(Relation::Deadline, place_of(*harm.deadline));
  diagnosis.losses = harm.losses;
  evidence.backward_calls = harm.backward_calls;
  if (harm.backward_calls > 0) add_growth(diagnosis, sizes_so_far(true));
  evidence.harm->has_stepped = harm.where.backward_calls > 0;
  if (harm.writer != nullptr) evidence.harm->writer = site_of(harm.writer, harm.where);
  evidence.batch = harm.batch;
  if (std::int64_t& count = evidence.harm->damaged_tensors;
      count > 0 && harm.facts.subject == Harmed::Parameter && !harm.facts.is_first_write)
    count = std::max(count, count_damaged_weights(*harm.origin));
  evidence.harm->weights = state_of_weights(harm);
  return diagnosis;
}

}  // namespace torchblame::detail
