#include "anomaly/alarms/alarms.h"

#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "anomaly/autograd/node_trace.h"
#include "anomaly/base/progress.h"
#include "anomaly/base/thread_state.h"
#include "anomaly/explain/births.h"
#include "anomaly/explain/locate.h"
#include "anomaly/ops/accelerator.h"
#include "anomaly/ops/bounds.h"
#include "anomaly/provenance/call_probe.h"
#include "exceptions/hints.h"
#include "exceptions/history.h"
#include "exceptions/pending.h"
#include "exceptions/shared_state.h"
#include "exceptions/text.h"
#include "torchblame/errors.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxAnnounced = 65536;

struct Announcements {};

bool is_news(Policy& policy, std::string key) {
  const Locked<Announcements> lock;
  if (policy.announced.size() >= kMaxAnnounced) policy.announced.clear();
  return policy.announced.insert(std::move(key)).second;
}

std::string weights_note(std::span<const at::Tensor> weights) {
  static const OpInfo& reader = pseudo_op("the report");
  Inspection inspection = inspect(weights, reader);
  std::erase_if(inspection.bad, [](const BadTensor& bad) {  // A deliberate Inf is no damage.
    const OriginPtr origin = bad.origins.best();
    return bad.census.nans == 0 && origin->blamed().how != HowBorn::Computed;
  });
  if (!inspection.bad.empty()) {
    return fmt::format("The weights are damaged: {} of {} tensors, among them {}.",
                       inspection.bad.size(), weights.size(),
                       name_or(weak_storage_of(inspection.bad.front().part), "one with no name"));
  }
  if (inspection.unreadable == 0) return "The weights are intact.";
  return fmt::format("{} of the weights could not be read; the others are intact.",
                     inspection.unreadable);
}

void add_history(Report& report, const Origin& birth, bool shows_losses) {
  if (shows_losses) report.losses = latest_losses();
  if (const auto growth = find_divergence(report.losses)) {
    const std::int64_t call =
        run_progress().backward_calls - static_cast<std::int64_t>(growth->steps_ago);
    report.help = {fmt::format(
        "the run has been diverging since backward call {}, so this line is only where it ended; "
        "lower the learning rate, or clip the gradients",
        call)};
  }
  if (birth.context.backward_calls > 0 && !report.remote) {
    report.notes.push_back(fmt::format(
        "Born {} backward call {}, with {} done.", birth.context.in_backward ? "in" : "after",
        birth.context.backward_calls, counted(birth.context.optimizer_steps, "optimizer step")));
  }
}

Report describe_hidden_birth(const Harm& harm) {
  Report report{.kind = "non_finite",
                .message = "compiled code",
                .blame = blame_compiled(*harm.traced_line, harm.where.live.resolve())};
  report.blame.label = "the value was born before this check";
  report.blame.step = harm.where.step;
  report.blame.rank = frontend().rank();
  report.help = {replay_help()};
  return report;
}

Report explain(const Harm& harm) {
  const Nested unobserved(thread_state().unobserved_depth);
  Report report = harm.origin_is_hidden ? describe_hidden_birth(harm)
                                        : describe_birth(*harm.origin, harm.roots);
  const auto name = harm.named.is_alive() ? frontend().name_of(harm.named.address()) : std::nullopt;
  const char* joint = harm.subject == "the gradient" ? " of " : " ";
  report.message =
      fmt::format("{}{} is {}, from {}{}", harm.subject, name ? joint + name->path : "",
                  kinds_text(harm.kinds), report.message, position_text(report.blame));
  if (report.remote) return report;  // One line, since the rank at fault has the rest.
  Place where = harm.traced_line != nullptr
                    ? blame_compiled(*harm.traced_line, harm.where.live.resolve())
                    : place_of(harm.where, {});
  where.label = harm.where_label;
  if (!harm.origin_is_hidden) relate(report, brief(std::move(where)));
  add_history(report, harm.origin->blamed(), harm.shows_losses);
  std::vector<std::string> state = harm.notes;
  if (!harm.weights.empty()) state.insert(state.begin(), weights_note(harm.weights));
  if (!state.empty()) report.notes.push_back(fmt::format("{}", fmt::join(state, " ")));
  report.help.insert(report.help.end(), harm.help.begin(), harm.help.end());
  return report;
}

// The report, if its line has not been announced. The stack is tested first, as that is cheap.
std::optional<Report> explain_if_news(Policy& policy, const Harm& harm, std::string_view channel) {
  const Context& birth = harm.origin->blamed().context;
  if (!is_news(policy,
               fmt::format("{} {} {}", channel, birth.live.hash(), birth.node.trace.hash()))) {
    return std::nullopt;
  }
  Report report = explain(harm);
  const std::string line = fmt::format("{} {}:{}", channel, report.blame.file.value_or(""),
                                       report.blame.line.value_or(0));
  return is_news(policy, line) ? std::optional(std::move(report)) : std::nullopt;
}

}  // namespace

Harm harm_of(const BadTensor& bad, std::string subject, std::string where_label) {
  return {.subject = std::move(subject),
          .kinds = bad.census.kinds(),
          .origin = bad.origins.best(),
          .where = current_context(),
          .where_label = std::move(where_label)};
}

void sound_alarm(Policy& policy, const Harm& harm) {
  mark_reported(*harm.origin);
  const Options& options = policy.options;
  if (!options.handler && options.on_anomaly == OnAnomaly::Raise) {
    Report report = explain(harm);
    forget_losses();
    throw AnomalyError(std::move(report));
  }
  ThreadState& thread = thread_state();
  const Nested unobserved(thread.unobserved_depth);
  const Nested in_handler(thread.handler_depth);
  if (options.handler) {
    const auto afterwards = c10::make_scope_exit(forget_bounds);
    options.handler(explain(harm));
  } else if (const auto report = explain_if_news(policy, harm, "warning")) {
    frontend().warn(*report);
  }
}

void log_once(Policy& policy, const Harm& harm, LogLevel level) {
  if (!frontend().logs(level)) return;
  if (const auto report = explain_if_news(policy, harm, "log")) frontend().log(level, *report);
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

void deliver_failed_checks(bool wait) {
  accelerator().collect_checks(wait);
  while (auto failure = take_failed_check()) {
    if (!failure->only_warns) throw CheckError(std::move(failure->report));
    frontend().warn(failure->report);
  }
}

}  // namespace torchblame::detail
