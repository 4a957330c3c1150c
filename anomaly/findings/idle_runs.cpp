#include "anomaly/findings/idle_runs.h"

#include <utility>

#include "exceptions/shared_state.h"

namespace torchblame::detail {
namespace {

struct IdleRuns : std::vector<Diagnosis> {};

}  // namespace

void report_if_idle_to_the_end(Diagnosis finding) {
  Locked<IdleRuns>()->push_back(std::move(finding));
}

std::vector<Diagnosis> take_findings_of_idle_runs() {
  return std::exchange(*Locked<IdleRuns>(), {});
}

}  // namespace torchblame::detail
