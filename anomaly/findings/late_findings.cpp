#include "anomaly/findings/late_findings.h"

#include <algorithm>
#include <utility>

#include "anomaly/base/shared_state.h"
#include "anomaly/explain/births.h"
#include "anomaly/findings/describe.h"
#include "anomaly/nonfinite/escapes.h"
#include "anomaly/nonfinite/looks.h"

namespace torchblame::detail {
namespace {

// To print a tensor, torch tests its values too.
bool is_printing(const Trace& trace) {
  return std::ranges::any_of(lines_of(trace), [](const StackFrame& frame) {
    return frame.file.ends_with("/torch/_tensor_str.py");
  });
}

bool is_dealt_with(const Escape& escape) {
  const auto has_alarm = [](const OriginPtr& origin) {
    return origin->blamed().has_reached_backward || origin->blamed().reported_in != kNeverReported;
  };
  const auto tests = [&](const Look& look) {
    return look.tells_nan && (look.is_at_marks || look.tick > escape.step_ended_at) &&
           !is_printing(look.trace);
  };
  const auto is_tested_outside = [](const Exit& exit) {
    return exit.way != FindingForm::Save &&
           program().tests_value(lines_of(exit.trace), kNaN).value_or(true);
  };
  return std::ranges::any_of(escape.origins, has_alarm) ||
         std::ranges::any_of(looks_at(escape.origins), tests) ||
         std::ranges::any_of(escape.exits, is_tested_outside);
}

struct IdleRuns : std::vector<Diagnosis> {};

}  // namespace

void find_escaped_nans(Inquiry& inquiry, std::int64_t age) {
  for (const Escape& escape : take_escapes(age)) {
    const Origin& origin = *escape.origins.front();
    const Trace& line = origin.blamed().context.live;
    if (inquiry.is_settled(FindingCode::EscapedNan, line)) continue;
    // A line that is known to be dealt with is not examined again in each step.
    inquiry.settle(FindingCode::EscapedNan, line);
    if (is_dealt_with(escape)) continue;
    Diagnosis& finding = inquiry.findings.emplace_back(explain_birth(origin));
    finding.kind = ReportKind::Finding;
    finding.evidence.finding = {.code = FindingCode::EscapedNan, .form = escape.exits[0].way};
    finding.relate(Relation::Effect, place_of(escape.exits[0].trace.resolve()));
  }
}

void report_if_idle_to_the_end(Diagnosis finding) {
  Locked<IdleRuns>()->push_back(std::move(finding));
}

std::vector<Diagnosis> take_findings_of_idle_runs() {
  return std::exchange(*Locked<IdleRuns>(), {});
}

}  // namespace torchblame::detail
