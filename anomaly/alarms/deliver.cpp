#include "anomaly/alarms/deliver.h"

#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include <utility>

#include "anomaly/base/frontend.h"
#include "anomaly/base/pending.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/base/thread_state.h"
#include "anomaly/explain/make_report.h"
#include "anomaly/ops/accelerator.h"
#include "anomaly/ops/bounds.h"
#include "torchblame/errors.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxAnnounced = 65536;

struct Announcements {};  // Its lock guards `Policy::announced`.

LogLevel level_of(Channel channel) {
  return channel == Channel::LogInfo ? LogLevel::Info : LogLevel::Warning;
}

}  // namespace

bool is_news(Policy& policy, Channel channel, const std::string& key) {
  const Locked<Announcements> lock;
  if (policy.announced.size() >= kMaxAnnounced) policy.announced.clear();
  return policy.announced.insert(fmt::format("{} {}", static_cast<int>(channel), key)).second;
}

Channel alarm_channel(const Options& options) {
  if (options.handler) return Channel::Handler;
  return options.on_anomaly == OnAnomaly::Raise ? Channel::Raise : Channel::Warn;
}

void deliver(Report report, Channel channel, const std::function<void(const Report&)>& handler) {
  if (channel == Channel::Raise) {
    const ReportKind kind = report.diagnosis->kind;
    if (kind == ReportKind::Check || kind == ReportKind::DeviceFault)
      throw CheckError(std::move(report));
    throw AnomalyError(std::move(report));
  }
  ThreadState& thread = thread_state();
  const Nested unobserved(thread.unobserved_depth);
  const Nested in_handler(thread.handler_depth);
  const auto after_unobserved_ops = c10::make_scope_exit(forget_bounds);
  try {
    if (channel == Channel::Handler) {
      handler(report);
    } else if (channel == Channel::Warn) {
      frontend().warn(report);
    } else if (channel == Channel::Announce) {
      frontend().announce(report);
    } else {
      frontend().log(level_of(channel), report);
    }
  } catch (const std::exception&) {
    thread.has_handler_thrown = true;
    throw;
  }
}

void deliver(Policy& policy, Channel channel, std::uint64_t key,
             const std::function<Report()>& make) {
  if (channel == Channel::Raise || channel == Channel::Handler) {
    deliver(make(), channel, policy.options.handler);
    return;
  }
  if (channel != Channel::Warn && !frontend().logs(level_of(channel))) return;
  if (!is_news(policy, channel, std::to_string(key))) return;
  Report report = make();
  const Blame& blame = report.blame;
  if (is_news(
          policy, channel,
          fmt::format("{} {}:{}", report.kind, blame.file.value_or(""), blame.line.value_or(0)))) {
    deliver(std::move(report), channel);
  }
}

void deliver_failed_checks(bool wait) {
  accelerator().collect_checks(wait);
  while (auto failure = take_failed_check()) {
    deliver(make_report(std::move(failure->diagnosis)),
            failure->only_warns ? Channel::Warn : Channel::Raise);
  }
}

}  // namespace torchblame::detail
