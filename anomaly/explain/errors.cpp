#include "anomaly/explain/errors.h"

#include <algorithm>
#include <utility>

#include "anomaly/base/switches.h"
#include "anomaly/base/thread_state.h"
#include "anomaly/explain/autograd_errors.h"
#include "anomaly/explain/births.h"
#include "anomaly/explain/locate.h"
#include "anomaly/explain/make_report.h"
#include "anomaly/explain/operands.h"
#include "anomaly/explain/run_state.h"
#include "anomaly/explain/sites.h"
#include "anomaly/nonfinite/call_probe.h"
#include "anomaly/nonfinite/deferred/journal.h"
#include "anomaly/nonfinite/inspect.h"
#include "anomaly/ops/accelerator.h"
#include "anomaly/record/node_trace.h"
#include "exceptions/report/text.h"
#include "exceptions/rules/mismatch.h"
#include "exceptions/rules/offenders.h"
#include "exceptions/rules/torch_messages.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxLivingNans = 3;

bool is_same_line(const Trace& trace, Frames stack) {
  return is_same_place(place_of(trace.resolve(Naming::LinesOnly)), place_of(stack));
}

Diagnosis start_on(const Raised& raised, ReportKind kind) {
  Diagnosis diagnosis = start_diagnosis(kind);
  diagnosis.evidence.error = ErrorFacts{.type = raised.type, .refusal = refusal_in(raised.message)};
  return diagnosis;
}

Diagnosis explain_assertion(const Raised& raised, const Rejection& rejection,
                            const Diagnosis& fault) {
  Diagnosis diagnosis = explain_birth(*rejection.origin);
  diagnosis.kind = fault.kind;
  diagnosis.evidence.error = ErrorFacts{.type = raised.type, .rejected = rejection.kinds};
  diagnosis.evidence.device = DeviceFacts{rejection.device.str(), DeviceFacts::State::Dead};
  diagnosis.relate(Relation::Rejection, place_of(rejection.where));
  return diagnosis;
}

// The cause may lie elsewhere: on a rank that has gone, or in a kernel that was launched earlier.
std::optional<Diagnosis> explain_remote_cause(const Raised& raised) {
  if (const WaitEnd end = wait_end_in(raised.message);
      end != WaitEnd::NotYet && frontend().rank()) {
    Diagnosis diagnosis = start_on(raised, ReportKind::Exception);
    diagnosis.evidence.error->peer_has_stopped = end == WaitEnd::LostPeer;
    diagnosis.evidence.error->has_timed_out = end == WaitEnd::Timeout;
    return diagnosis;
  }
  auto fault = accelerator().explain_fault(raised.message);
  if (fault && fault->kind == ReportKind::DeviceFault && !fault->evidence.failed_op) {
    if (const auto rejection = find_rejection())
      fault = explain_assertion(raised, *rejection, *fault);
  }
  if (fault) fault->relate(Relation::Surfacing, place_of(raised.stack));
  return fault;
}

// The op that raised this very error.
const OpFailure* failure_behind(const Raised& raised) {
  const auto& last = last_op_failure();
  // Python's bindings respell a few type names, but never in a message's first words.
  const auto has_start_of = [](std::string_view text, std::string_view other) {
    return !other.empty() && contains(text, other.substr(0, 12));
  };
  // The message of a kernel that is written in Python has the error's type in front.
  if (last &&
      (last->message.empty() || has_start_of(raised.message, last->message) ||
       has_start_of(last->message, raised.message)) &&
      is_same_line(last->trace, raised.stack)) {
    return &*last;
  }
  return raised.reconstructed ? &*raised.reconstructed : nullptr;
}

// Some libraries take their own frames out of a traceback, which then ends at their `raise`.
void restore_hidden_frames(Raised& raised) {
  const auto& last = last_op_failure();
  const auto own_line = own_line_behind(raised.stack);
  if (!last || !own_line || last->message.empty() || !contains(raised.message, last->message) ||
      !contains(place_of(raised.stack).source.value_or(""), "raise "))
    return;
  Stack stack = last->trace.resolve();
  const bool has_own_line = std::ranges::any_of(stack, [&](const StackFrame& frame) {
    return frame.file == own_line->file && frame.line == own_line->line;
  });
  if (has_own_line) raised.stack = std::move(stack);
}

// A mask in an operand does not explain a mismatch of shapes, so the error must be about values.
bool rejects_values(const OpFailure& failure, std::string_view message) {
  return is_about_values(message) || failure.op->family == Family::Assertion;
}

OriginPtr rejected_value(const Raised& raised, const OpFailure* failure) {
  if (failure != nullptr && failure->non_finite && rejects_values(*failure, raised.message)) {
    return failure->non_finite;
  }
  static const OpInfo& reader = pseudo_op("a check of torch's");
  const Inspection inspection = inspect(raised.rejected, reader);
  if (const BadTensor* worst = inspection.worst()) {
    OriginPtr origin = worst->origins.best();
    if ((worst->kinds & kNaN) != 0 || origin->blamed().how != HowBorn::Literal) return origin;
  }
  // linalg tests a status that an earlier op left, and `int(x)` fails on a number.
  const bool is_linalg = failure != nullptr && failure->op->family == Family::StatusCheck;
  if (is_linalg || mentions_non_finite(raised.message)) {
    for (const Sighting& sighting : recent_sightings()) {
      // What the factorization has made of a finite matrix is not what it has refused.
      const OpInfo* maker = sighting.origin->blamed().op;
      const bool is_own_result = is_linalg && sighting.origin->blamed().how == HowBorn::Computed &&
                                 maker->family == Family::Factorization;
      if (sighting.trace && !is_own_result && is_same_line(sighting.trace, raised.stack))
        return sighting.origin;
    }
  }
  return nullptr;
}

FailedOp describe_op_call(const OpFailure& failure, std::string_view message) {
  FailedOp failed{failure.op->stem, failure.facts, std::nullopt, failure.bad_index};
  // The lists of an optimizer's op are not meant to agree with each other.
  if (!failed.bad_index && !failure.op->has(kColumns))
    failed.mismatch = find_mismatch(failure.op->family, failure.facts, message);
  return failed;
}

void name_operands(OpFacts& facts, const OpFailure& failure, const Raised& raised) {
  facts = with_names(std::move(facts));
  for (std::size_t i = 0; i < facts.operands.size(); ++i) {
    const SeenTensor& own = failure.operands[i];
    for (const auto& [name, seen] : raised.variables) {
      if (!facts.operands[i].name && own.storage != nullptr && seen.storage == own.storage &&
          seen.view.tensor == own.view.tensor)
        facts.operands[i].name = Name{TensorRole::Variable, name};
    }
  }
}

std::vector<Accused> accused_of(const OpFailure& failure, const FailedOp& failed,
                                const Raised& raised) {
  if (raised.disagreement && &failure == &*raised.reconstructed)
    return accuse_all(failed.facts, *raised.disagreement);
  return failure.op->has(kColumns) ? std::vector<Accused>()
                                   : find_offenders(failure.op->family, failed, raised.message);
}

// A layer's own terms, input and weight, read better than those of the op that it comes down to.
bool is_clearer_as_layer(const Raised& raised) {
  if (!raised.reconstructed) return false;
  const FailedOp layer = describe_op_call(*raised.reconstructed, raised.message);
  const bool is_plain_function = raised.reconstructed->op->is_pseudo && !raised.disagreement;
  return !is_plain_function && (raised.disagreement || layer.mismatch || layer.bad_index);
}

void add_samples(Diagnosis& diagnosis, const OpFailure& failure) {
  if (failure.bad_sample) {
    diagnosis.evidence.sample_basis = SampleBasis::Data;
    diagnosis.samples = {*failure.bad_sample};
  } else if (const auto& batch = thread_state().batch; batch && failure.bad_index) {
    add_samples_of_index(diagnosis, *batch,
                         failure.facts.operands[failure.bad_index->operand].shape,
                         failure.bad_index->position);
  }
}

void add_failed_op(Diagnosis& diagnosis, const Raised& raised, const OpFailure& thrower) {
  const OpFailure& failure = is_clearer_as_layer(raised) ? *raised.reconstructed : thrower;
  Evidence& evidence = diagnosis.evidence;
  FailedOp& failed = evidence.failed_op.emplace(describe_op_call(failure, raised.message));
  failed.op = thrower.op->stem;
  failed.site = site_of(failure.op, evidence.called, evidence.error.value().node);
  if (failed.site.called.function.empty()) failed.site.op = failed.op;
  failed.site.is_inner &= raised.reconstructed ? &failure != &*raised.reconstructed : true;
  if (failure.op->family ==
      Family::StatusCheck) {  // The check only tests a code that the real op has left.
    failed.facts = {};
    failed.op = failed.site.op = evidence.called.function;
    return;
  }
  if (!thrower.op->is_pseudo) diagnosis.blame.op = thrower.op->name;
  name_operands(failed.facts, failure, raised);
  std::vector<Rejected> rejected;
  for (Accused& accused : accused_of(failure, failed, raised))
    rejected.push_back({std::move(accused.offender), failure.operands[accused.operand]});
  // In backward the operands are gradients, which the program has not made.
  if (!evidence.called.is_derivative) add_offenders(diagnosis, std::move(rejected));
  add_samples(diagnosis, failure);
}

void relate_living_nans(Diagnosis& diagnosis, bool may_wait) {
  const std::vector<OriginPtr> origins = living_nans(may_wait);
  for (const OriginPtr& origin :
       std::span(origins).first(std::min(origins.size(), kMaxLivingNans))) {
    const Diagnosis living = explain_birth(*origin);
    diagnosis.relate(Relation::LivingNan, living.blame, living.evidence.birth);
  }
}

Diagnosis explain_rejection(const Raised& raised, const Origin& origin, bool has_op) {
  Diagnosis diagnosis = explain_birth(origin);
  diagnosis.kind = ReportKind::Exception;
  const bool is_torchs =
      has_op || (!raised.stack.empty() && raised.stack.back().owner == Owner::Framework);
  diagnosis.evidence.error =
      ErrorFacts{.type = raised.type, .rejected = origin.kind, .is_torchs = is_torchs};
  diagnosis.relate(Relation::Rejection,
                   is_torchs ? place_of(raised.stack)
                             : own_line_behind(raised.stack).value_or(place_of(raised.stack)));
  return diagnosis;
}

void explain_node_error(Diagnosis& diagnosis, const Raised& raised,
                        const std::optional<NodeFailure>& node) {
  const Stack forward = node ? forward_stack(node->lineage, false) : Stack();
  diagnosis.blame_backward(raised.stack, forward);
  if (const OpFailure* failure = failure_behind(raised)) add_failed_op(diagnosis, raised, *failure);
  if (!node) return;
  if (!diagnosis.blame.op) diagnosis.blame.op = node->name;
  if (has_role(forward, Role::Checkpoint)) return;
  for (auto parent = node->lineage.parent; parent; parent = parent->parent) {
    diagnosis.relate(Relation::ParentNode, place_of(parent->trace.resolve()));
  }
}

// The samples that do not fit each other come first, as a long list is cut.
void put_unfit_samples_first(Diagnosis& diagnosis) {
  const auto& failed = diagnosis.evidence.failed_op;
  std::vector<std::string>& samples = diagnosis.samples;
  if (!failed || !failed->mismatch || failed->site.family != Family::Stack ||
      failed->mismatch->right >= samples.size())
    return;
  const auto unfit = samples.begin() + static_cast<std::ptrdiff_t>(failed->mismatch->right);
  std::rotate(samples.begin(), unfit, unfit + 1);
}

void add_frame_facts(Diagnosis& diagnosis, const Raised& raised) {
  if (!raised.frames) return;
  const FrameFacts& facts = *raised.frames;
  diagnosis.modules = facts.modules;
  diagnosis.evidence.failed_call = facts.failed_call;
  ErrorFacts& error = diagnosis.evidence.error.value();
  error.message = facts.message;
  error.bad_setting = facts.bad_setting;
  error.wrapped_keys = facts.wrapped_keys;
  error.empty_loader = facts.empty_loader;
  for (const Related& place : facts.related) diagnosis.relate(place.relation, place);
  if (facts.samples.empty()) return;
  diagnosis.samples = facts.samples;
  diagnosis.evidence.sample_basis = SampleBasis::Loading;
  put_unfit_samples_first(diagnosis);
}

}  // namespace

Diagnosis explain_error(Raised raised) {
  const Nested unobserved(thread_state().unobserved_depth);
  restore_hidden_frames(raised);
  if (auto remote = explain_remote_cause(raised)) return *remote;
  const bool may_wait = accelerator().wait_briefly();
  const OpFailure* failure = failure_behind(raised);
  if (const OriginPtr origin = rejected_value(raised, failure)) {
    Diagnosis diagnosis = explain_rejection(raised, *origin, failure != nullptr);
    add_run_state(diagnosis, false, may_wait);
    add_frame_facts(diagnosis, raised);
    return diagnosis;
  }
  Diagnosis diagnosis = start_on(raised, ReportKind::Exception);
  diagnosis.blame_stack(raised.stack);
  diagnosis.phase = phase_of(raised.stack);
  if (failure != nullptr) add_failed_op(diagnosis, raised, *failure);
  relate_living_nans(diagnosis, may_wait);
  add_run_state(diagnosis, false, may_wait);
  add_frame_facts(diagnosis, raised);
  return diagnosis;
}

Diagnosis explain_backward_error(const Raised& raised, const BackwardRequest& request,
                                 const Trace& call) {
  const Nested unobserved(thread_state().unobserved_depth);
  const std::optional<NodeFailure> node = take_node_failure();
  if (auto remote = explain_remote_cause(raised)) return *remote;
  Diagnosis diagnosis = start_on(raised, ReportKind::BackwardError);
  ErrorFacts& error = *diagnosis.evidence.error;
  error.is_in_programs_code = has_blamable_frame(inside_backward(raised.stack));
  if (node) error.node = node->name;
  if (node && node->step) diagnosis.blame.step = node->step;
  if (!explain_classic_error(diagnosis, raised, request, node)) {
    // The arguments were refused, or a final callback failed.
    if (!node && is_tracing_nodes() && !error.is_in_programs_code) {
      diagnosis = explain_error(raised);
      if (tells_of_unused_input(raised.message)) add_unused_inputs(diagnosis, request);
      return diagnosis;
    }
    explain_node_error(diagnosis, raised, node);
    const bool may_wait = accelerator().wait_briefly();
    relate_living_nans(diagnosis, may_wait);
    add_run_state(diagnosis, request.accumulates, may_wait);
  }
  diagnosis.evidence.lacks_forward_trace =
      diagnosis.kind != ReportKind::NoGraph && (!node || !node->lineage.trace);
  diagnosis.show_own_line(call.resolve());
  diagnosis.relate(request.accumulates ? Relation::BackwardCall : Relation::GradCall,
                   place_of(call.resolve()));
  return diagnosis;
}

void relate_callback(Diagnosis& diagnosis, const Place& line) {
  Related callback{line, Relation::Callback};
  callback.module.reset();  // Traced code knows a module only by a part of its name.
  diagnosis.related.insert(diagnosis.related.begin(), std::move(callback));
}

}  // namespace torchblame::detail
