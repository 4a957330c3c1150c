#include "anomaly/alarms/findings.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "anomaly/alarms/deliver.h"
#include "anomaly/explain/make_report.h"
#include "anomaly/findings/program.h"
#include "exceptions/rules/silencing.h"

namespace torchblame::detail {
namespace {

// Nobody can put a comment into a package, so the program's own line behind it counts too.
std::vector<std::string> codes_in_comments(const Diagnosis& finding) {
  std::vector<std::string> codes = codes_silenced_by(finding.blame.source.value_or(""));
  for (const Related& place : finding.related) {
    if (place.relation == Relation::OwnCode)
      std::ranges::move(codes_silenced_by(place.source.value_or("")), std::back_inserter(codes));
  }
  return codes;
}

bool is_silenced_by_project(const std::string& code, const Diagnosis& finding) {
  const auto silences = [&](const Place& place) {
    return place.file && program().silences(code, *place.file);
  };
  return silences(finding.blame) || std::ranges::any_of(finding.related, [&](const Related& place) {
           return place.relation == Relation::OwnCode && silences(place);
         });
}

Channel finding_channel(const Options& options) {
  if (options.finding_handler) return Channel::Handler;
  return options.on_finding == OnFinding::Raise ? Channel::Raise : Channel::LogWarning;
}

}  // namespace

void deliver_findings(Policy& policy, std::vector<Diagnosis>& findings) {
  const Options& options = policy.options;
  while (!findings.empty()) {
    Diagnosis finding = std::move(findings.front());
    findings.erase(findings.begin());
    FindingFacts& facts = finding.evidence.finding.value();
    const std::string code = code_text(facts.code);
    const std::vector<std::string> commented = codes_in_comments(finding);
    const std::string key = fmt::format("{} {}:{}", code, finding.blame.file.value_or(""),
                                        finding.blame.line.value_or(0));
    if (std::ranges::count(options.ignore, code) > 0 || std::ranges::count(commented, code) > 0 ||
        is_silenced_by_project(code, finding) || !is_news(policy, finding_channel(options), key))
      continue;
    facts.unknown_code = first_unknown_code(commented).value_or("");
    deliver(make_report(std::move(finding)), finding_channel(options), options.finding_handler);
  }
}

}  // namespace torchblame::detail
