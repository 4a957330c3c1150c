#include "anomaly/explain/make_report.h"

#include <atomic>
#include <ranges>
#include <utility>

#include "anomaly/base/blocks.h"
#include "anomaly/base/frontend.h"
#include "anomaly/base/losses.h"
#include "anomaly/base/switches.h"
#include "anomaly/base/thread_state.h"
#include "anomaly/tensors/storages.h"
#include "exceptions/wording/words.h"

namespace torchblame::detail {

namespace {
constexpr std::size_t kMaxNamedOperands = 8;

std::atomic<std::uint64_t> report_count{0};
}  // namespace

std::uint64_t reports_made() {
  return report_count;
}

void count_unmade_report() {
  ++report_count;
}

Diagnosis start_diagnosis(ReportKind kind) {
  Diagnosis diagnosis{.kind = kind};
  diagnosis.blame.rank = frontend().rank();
  diagnosis.blame.step = current_step();
  diagnosis.evidence.ops_were_watched = is_scanning_ops();
  return diagnosis;
}

std::optional<Name> name_of(const WeakStorage& storage, bool may_search) {
  return is_alive(storage) ? frontend().name_of(storage.last_address(), may_search) : std::nullopt;
}

OpFacts with_names(OpFacts facts) {
  for (TensorFacts& operand : facts.operands | std::views::take(kMaxNamedOperands)) {
    if (!operand.is_number) operand.name = name_of(operand.storage, operand.is_parameter);
  }
  return facts;
}

Report make_report(Diagnosis diagnosis) {
  if (!diagnosis.evidence.batch && !diagnosis.is_remote()) {
    const Nested unobserved(thread_state().unobserved_depth);
    diagnosis.evidence.batch = frontend().batch_summary();
  }
  if (!diagnosis.is_remote()) diagnosis.evidence.spike = largest_spike();
  ++report_count;
  return put_into_words(std::move(diagnosis));
}

}  // namespace torchblame::detail
