#include "anomaly/explain/harm.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <unordered_set>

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
// leaf, and may be the very one that is bad.
std::optional<WeightsState> state_of_weights(const Harm& harm) {
  std::vector<at::Tensor> weights = lock_living(harm.weights);
  std::unordered_set<const void*> listed;
  std::unordered_set<const void*> parameters;
  for (const at::Tensor& leaf : weights) listed.insert(storage_of(leaf));
  for (const StateTensor& state :
       weights.empty() ? std::vector<StateTensor>() : frontend().state()) {
    if (state.role != TensorRole::Parameter) continue;
    for (at::Tensor& part : unwrapped(state.tensor)) {
      parameters.insert(storage_of(part));
      if (!state.tensor.requires_grad() && listed.insert(storage_of(part)).second)
        weights.push_back(std::move(part));
    }
  }
  if (parameters.empty()) weights.clear();
  if (weights.empty() && harm.unreadable_weights == 0) return std::nullopt;
  static const OpInfo& reader = pseudo_op("the report");
  WeightsState state{.total = std::ssize(weights) + harm.unreadable_weights,
                     .unreadable = harm.unreadable_weights};
  bool has_other_bad_leaf = false;
  for (const BadTensor& bad : inspect(weights, reader).bad) {
    if (!parameters.contains(storage_of(bad.part))) {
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
  state.largest = largest_in(weights);
  return state;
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
  if (harm.backward_calls > 0) add_growth(diagnosis, true);
  evidence.harm->has_stepped = harm.where.backward_calls > 0;
  if (harm.writer != nullptr) evidence.harm->writer = site_of(harm.writer, harm.where);
  evidence.batch = harm.batch;
  evidence.harm->weights = state_of_weights(harm);
  return diagnosis;
}

}  // namespace torchblame::detail
