#include "anomaly/explain/harm.h"

#include <algorithm>

#include "anomaly/autograd/node_trace.h"
#include "anomaly/base/progress.h"
#include "anomaly/base/thread_state.h"
#include "anomaly/explain/locate.h"
#include "anomaly/explain/make_report.h"
#include "anomaly/tensors/tensors.h"
#include "exceptions/history.h"

namespace torchblame::detail {
namespace {

WeightsState state_of(const std::vector<at::Tensor>& weights, std::int64_t unreadable) {
  static const OpInfo& reader = pseudo_op("the report");
  Inspection inspection = inspect(weights, reader);
  std::erase_if(inspection.bad, [](const BadTensor& bad) {  // A deliberate Inf is no damage.
    return (bad.kinds & kNaN) == 0 && bad.origins.best()->blamed().how != HowBorn::Computed;
  });
  WeightsState state{std::ssize(weights) + unreadable, std::ssize(inspection.bad), unreadable};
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
  if (!harm.origin_is_hidden) {
    diagnosis.relate(Relation::Harm,
                     harm.traced_line != nullptr
                         ? blame_compiled(*harm.traced_line, harm.where.live.resolve())
                         : place_of(harm.where));
  }
  if (harm.backward_call) diagnosis.relate(Relation::BackwardCall, place_of(*harm.backward_call));
  if (harm.deadline) diagnosis.relate(Relation::Deadline, place_of(*harm.deadline));
  diagnosis.losses = harm.losses;
  evidence.backward_calls = harm.backward_calls;
  evidence.divergence = find_divergence(harm.losses);
  evidence.batch = harm.batch;
  if (const auto weights = lock_living(harm.weights);
      !weights.empty() || harm.unreadable_weights > 0) {
    evidence.harm->weights = state_of(weights, harm.unreadable_weights);
  }
  return diagnosis;
}

}  // namespace torchblame::detail
