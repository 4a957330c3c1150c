#include "anomaly/explain/errors.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <utility>

#include "anomaly/autograd/node_trace.h"
#include "anomaly/base/switches.h"
#include "anomaly/base/thread_state.h"
#include "anomaly/explain/autograd_errors.h"
#include "anomaly/explain/births.h"
#include "anomaly/explain/locate.h"
#include "anomaly/ops/accelerator.h"
#include "anomaly/provenance/call_probe.h"
#include "anomaly/provenance/device_log.h"
#include "exceptions/mismatch.h"
#include "exceptions/text.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxLivingNans = 3;

bool is_same_line(const Trace& trace, Frames stack) {
  const Place a = place_of(trace.resolve(Naming::LinesOnly), {});
  const Place b = place_of(stack, {});
  return a.file == b.file && a.line == b.line;
}

bool mentions_non_finite(std::string_view message) {
  std::string word;
  for (const char letter : std::string(message) + " ") {
    if (std::isalpha(static_cast<unsigned char>(letter)) != 0) {
      word += static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    } else if (is_one_of(std::exchange(word, {}), {"nan", "nans", "inf", "infinity", "finite"})) {
      return true;
    }
  }
  return false;
}

// Errors whose cause lies elsewhere: on a rank that has gone, or in a kernel launched earlier.
std::optional<Report> explain_remote_cause(const Raised& raised) {
  Report report;
  report.blame.rank = frontend().rank();
  report.blame.step = thread_state().step;
  if (report.blame.rank && contains_any(raised.message, {"gloo", "NCCL"}) &&
      contains_any(raised.message, {"by peer", "Connection closed", "remote process exited"})) {
    report.kind = "exception";
    report.message =
        "another rank has stopped, and its report has the cause" + position_text(report.blame);
    report.remote = true;
    return report;
  }
  if (!accelerator().explain_fault(report, raised.message)) return std::nullopt;
  relate(report,
         brief(place_of(raised.stack, "the error surfaced here; this line may be innocent")));
  return report;
}

// The op that raised this very error.
const OpFailure* failure_behind(const Raised& raised) {
  const auto& last = last_op_failure();
  // Python's bindings respell a few type names, but never in a message's first words.
  if (last && contains(raised.message, std::string_view(last->message).substr(0, 12)) &&
      is_same_line(last->trace, raised.stack)) {
    return &*last;
  }
  return raised.reconstructed ? &*raised.reconstructed : nullptr;
}

// A mask in an operand does not explain a mismatch of shapes, so the error must be about values.
bool rejects_values(const OpFailure& failure, std::string_view message) {
  return mentions_non_finite(message) ||
         contains_any(message, {"between 0 and 1", "p_in", "<= p", "std >= 0", "Poisson rate",
                                "probability", "positive-definite", "failed to converge"}) ||
         failure.op->family == Family::Assertion;
}

OriginPtr rejected_value(const Raised& raised, const OpFailure* failure) {
  if (failure != nullptr && failure->non_finite && rejects_values(*failure, raised.message)) {
    return failure->non_finite;
  }
  static const OpInfo& reader = pseudo_op("a check of torch's");
  const Inspection inspection = inspect(raised.rejected, reader);
  if (const BadTensor* worst = inspection.worst()) {
    OriginPtr origin = worst->origins.best();
    if (worst->census.nans > 0 || origin->blamed().how != HowBorn::Literal) return origin;
  }
  // linalg tests a status that an earlier op left, and `int(x)` fails on a number.
  const bool is_linalg = failure != nullptr && failure->op->family == Family::StatusCheck;
  if (is_linalg || mentions_non_finite(raised.message)) {
    for (const Sighting& sighting : recent_sightings()) {
      if (sighting.trace && is_same_line(sighting.trace, raised.stack)) return sighting.origin;
    }
  }
  return nullptr;
}

void describe_operands(Report& report, const OpFailure& failure, std::string_view message) {
  auto detail = failure.bad_index;
  if (!detail) detail = find_mismatch(failure.op->family, failure.facts, message);
  report.blame.label = detail.value_or("");
  report.facts = operand_lines(failure.facts);
}

void relate_living_nans(Report& report) {
  const std::vector<OriginPtr> origins = living_nans();
  for (const OriginPtr& origin :
       std::span(origins).first(std::min(origins.size(), kMaxLivingNans))) {
    const Report birth = describe_birth(*origin);
    Place place = birth.blame;
    place.label = fmt::format("a NaN that is still alive comes from here: {}", birth.message);
    relate(report, std::move(place));
  }
}

Report explain_rejection(const Raised& raised, const Origin& origin) {
  Report report = describe_birth(origin);
  report.message =
      fmt::format("{}: torch rejected a {} from {}{}", raised.type, kinds_text(origin.kind),
                  report.message, position_text(report.blame));
  relate(report, place_of(raised.stack, "it was rejected here"));
  return report;
}

void explain_node_error(Report& report, const Raised& raised,
                        const std::optional<NodeFailure>& node) {
  report.kind = "backward_error";
  const Stack forward = node ? forward_stack(node->lineage, false) : Stack();
  blame_backward(report, raised.stack, forward);
  if (const OpFailure* failure = failure_behind(raised)) {
    describe_operands(report, *failure, raised.message);
    report.blame.op = failure->op->name;
  }
  report.message = fmt::format("{} in the backward pass", raised.type);
  if (!node) return;
  report.message += ", in " + node->name;
  if (!report.blame.op) report.blame.op = node->name;
  if (report.blame.label.empty() && !has_blamable_frame(inside_backward(raised.stack))) {
    report.blame.label = fmt::format("{} was made here", node->name);
  }
  if (!has_role(forward, Role::Checkpoint)) {
    for (auto parent = node->lineage.parent; parent; parent = parent->parent) {
      relate(report,
             place_of(parent->trace.resolve(), "that node is part of this line's gradient"));
    }
  }
}

}  // namespace

Report explain_error(const Raised& raised) {
  const Nested unobserved(thread_state().unobserved_depth);
  if (auto remote = explain_remote_cause(raised)) return *remote;
  Report report;
  report.kind = "exception";
  blame_stack(report, raised.stack);
  report.blame.phase = phase_of(raised.stack);
  report.blame.step = thread_state().step;
  report.blame.rank = frontend().rank();

  if (accelerator().wait_briefly()) settle_device_log();
  const OpFailure* failure = failure_behind(raised);
  if (const OriginPtr origin = rejected_value(raised, failure)) {
    report = explain_rejection(raised, *origin);
    report.kind = "exception";
    return report;
  }
  report.message = raised.type;
  if (failure != nullptr) {
    // A layer's own terms, input and weight, read better than those of the op that it comes down
    // to.
    if (raised.reconstructed) describe_operands(report, *raised.reconstructed, raised.message);
    if (report.blame.label.empty()) describe_operands(report, *failure, raised.message);
    if (!failure->op->is_pseudo) report.blame.op = failure->op->name;
    report.message += " from " + failure->op->stem;
  }
  if (report.blame.module && !report.blame.module->empty()) {
    report.message += " in " + *report.blame.module;
  }
  report.message += position_text(report.blame);
  relate_living_nans(report);
  return report;
}

Report explain_backward_error(const Raised& raised, const BackwardRequest& request,
                              const Trace& call) {
  const Nested unobserved(thread_state().unobserved_depth);
  const std::optional<NodeFailure> node = take_node_failure();
  if (auto remote = explain_remote_cause(raised)) return *remote;
  Report report;
  report.blame.rank = frontend().rank();
  report.blame.step = node && node->step ? node->step : thread_state().step;
  if (!explain_classic_error(report, raised, request, node)) {
    // The arguments were refused, or a final callback failed.
    if (!node && is_tracing_nodes() && !has_blamable_frame(inside_backward(raised.stack))) {
      return explain_error(raised);
    }
    explain_node_error(report, raised, node);
    relate_living_nans(report);
  }
  if (report.kind != "no_graph" && (!node || !node->lineage.trace)) note_missing_trace(report);
  relate(report, brief(place_of(call.resolve(), request.accumulates ? "backward() was called here"
                                                                    : "grad() was called here")));
  report.message += position_text(report.blame);
  return report;
}

}  // namespace torchblame::detail
