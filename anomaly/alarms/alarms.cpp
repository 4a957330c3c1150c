#include "anomaly/alarms/alarms.h"

#include "anomaly/base/losses.h"
#include "anomaly/base/progress.h"
#include "anomaly/explain/make_report.h"
#include "anomaly/nonfinite/weight_sizes.h"

namespace torchblame::detail {
namespace {

std::uint64_t line_key(const Harm& harm) {
  return harm.origin->blamed().context.stacks_hash();
}

}  // namespace

void sound_alarm(Policy& policy, const Harm& harm) {
  mark_reported(*harm.origin);
  const Channel channel = alarm_channel(policy.options);
  deliver(policy, channel, line_key(harm), [&] {
    Report report = make_report(explain_harm(harm));
    if (channel == Channel::Raise) {  // A program that catches this begins anew.
      forget_losses();
      forget_sizes();
    }
    return report;
  });
}

void log_once(Policy& policy, const Harm& harm, Channel channel) {
  deliver(policy, channel, line_key(harm), [&] {
    Diagnosis diagnosis = explain_harm(harm);
    diagnosis.evidence.harm.value().is_forgiven = true;
    return make_report(std::move(diagnosis));
  });
}

void mark_reported(const Origin& origin) {
  const Origin& birth = origin.blamed();
  birth.reported_in = total_progress().backward_calls;
  if (birth.history) birth.history->births = 0;  // Its next birth is measured in full again.
}

bool was_just_reported(const Origin& origin) {
  return origin.blamed().reported_in == total_progress().backward_calls;
}

void mark_reported(const Inspection& inspection) {
  for (const BadTensor& bad : inspection.bad) {
    for (const NonFinite kind : kEachKind) {
      if (bad.origins[kind]) mark_reported(*bad.origins[kind]);
    }
  }
}

}  // namespace torchblame::detail
