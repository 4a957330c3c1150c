#include "anomaly/explain/harm.h"

#include <algorithm>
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

// The leaves of a graph may be inputs, which no module or optimizer holds. A frozen parameter is no
// leaf, and may be the very one that is bad.
std::vector<at::Tensor> weights_around(std::vector<at::Tensor> leaves) {
  std::unordered_set<const void*> known;
  for (const at::Tensor& leaf : leaves) known.insert(storage_of(leaf));
  bool has_parameter = false;
  for (const StateTensor& state :
       leaves.empty() ? std::vector<StateTensor>() : frontend().state()) {
    if (state.role != TensorRole::Parameter) continue;
    has_parameter = true;
    for (at::Tensor& part :
         state.tensor.requires_grad() ? std::vector<at::Tensor>() : unwrapped(state.tensor)) {
      if (known.insert(storage_of(part)).second) leaves.push_back(std::move(part));
    }
  }
  return has_parameter ? leaves : std::vector<at::Tensor>();
}

WeightsState state_of(const std::vector<at::Tensor>& weights, std::int64_t unreadable) {
  static const OpInfo& reader = pseudo_op("the report");
  Inspection inspection = inspect(weights, reader);
  std::erase_if(inspection.bad, [](const BadTensor& bad) {  // A deliberate Inf is no damage.
    return (bad.kinds & kNaN) == 0 && bad.origins.best()->blamed().how != HowBorn::Computed;
  });
  WeightsState state{std::ssize(weights) + unreadable, std::ssize(inspection.bad), unreadable};
  if (state.damaged == 0) state.largest = largest_in(weights);
  if (state.damaged > 0)
    state.first_damaged = name_of(weak_storage_of(inspection.bad.front().part));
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
  const std::vector<at::Tensor> weights = weights_around(lock_living(harm.weights));
  if (!weights.empty() || harm.unreadable_weights > 0) {
    evidence.harm->weights = state_of(weights, harm.unreadable_weights);
  }
  return diagnosis;
}

}  // namespace torchblame::detail
