#include "anomaly/explain/make_report.h"

#include <utility>

#include "anomaly/base/frontend.h"
#include "anomaly/base/switches.h"
#include "anomaly/base/thread_state.h"
#include "exceptions/wording/words.h"

namespace torchblame::detail {

Diagnosis start_diagnosis(ReportKind kind) {
  Diagnosis diagnosis{.kind = kind};
  diagnosis.blame.rank = frontend().rank();
  diagnosis.blame.step = thread_state().step;
  diagnosis.evidence.ops_were_watched = is_scanning_ops();
  return diagnosis;
}

std::optional<Name> name_of(const WeakStorage& storage) {
  return storage.is_alive() ? frontend().name_of(storage.address()) : std::nullopt;
}

OpFacts with_names(OpFacts facts) {
  for (TensorFacts& operand : facts.operands) operand.name = name_of(operand.parameter);
  return facts;
}

Report make_report(Diagnosis diagnosis) {
  if (!diagnosis.evidence.batch && !diagnosis.is_remote()) {
    const Nested unobserved(thread_state().unobserved_depth);
    diagnosis.evidence.batch = frontend().batch_summary();
  }
  return put_into_words(std::move(diagnosis));
}

}  // namespace torchblame::detail
