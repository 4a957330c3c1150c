#include "anomaly/explain/births.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "anomaly/base/switches.h"
#include "anomaly/explain/locate.h"
#include "anomaly/explain/make_report.h"
#include "anomaly/explain/sites.h"
#include "anomaly/graph/graph.h"
#include "anomaly/graph/trail.h"
#include "anomaly/nonfinite/branches.h"
#include "anomaly/nonfinite/collectives.h"
#include "anomaly/record/node_trace.h"
#include "anomaly/tensors/tensors.h"
#include "exceptions/report/text.h"
#include "exceptions/rules/causes.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxCandidates = 12;

TensorRead read_at_birth(Graph& graph, const TensorFacts& operand, const Origin& birth) {
  return graph.read_of({operand.storage.last_address(), birth.context.tick});
}

bool divides_class_loss(const Origin& birth) {
  const TensorFacts* numerator = birth.op->family == Family::Divide && birth.kind == kNaN
                                     ? birth.facts.operand("self")
                                     : nullptr;
  if (numerator == nullptr || numerator->numel() != 1) return false;
  Graph graph;
  const Value* loss = last_seen_writer_of(read_at_birth(graph, *numerator, birth));
  return loss != nullptr && loss->op->family == Family::ClassLoss && !loss->reads.empty() &&
         loss->reads.front().value->numel > 0;
}

std::optional<Cause> cause_at(const OpSite& site, const Origin& birth, bool in_optimizer) {
  return find_cause({site, birth.op->has(kInfIsOverflow), birth.facts, birth.kind,
                     birth.cause_is_mask, in_optimizer, divides_class_loss(birth)});
}

void add_underflow(Diagnosis& diagnosis, const Origin& origin) {
  const bool divides =
      origin.op->family == Family::Divide || origin.op->family == Family::DivideAndAdd;
  const auto& operands = origin.facts.operands;
  if (operands.empty() || (divides && operands.size() < 2)) return;
  Graph graph;
  const auto [rounding, is_at_one] =
      find_underflow(read_at_birth(graph, divides ? operands.back() : operands.front(), origin));
  const Stack stack = rounding == nullptr ? Stack() : rounding->trace.resolve(Naming::CallOnly);
  if (!has_blamable_frame(stack)) return;
  diagnosis.evidence.birth->underflow = {site_of(rounding->op, called_at_origin(stack)),
                                         name_of(rounding->form.type), is_at_one};
  diagnosis.relate(Relation::Underflow, place_of(stack));
}

// A write from outside torch is not seen, so ordinary values may well be meant.
bool looks_like_stale_memory(const TensorFacts& tensor) {
  return tensor.census &&
         (tensor.census->kinds() != 0 ||
          std::max(-tensor.census->min.value_or(0), tensor.census->max.value_or(0)) > kAbsurdSize);
}

// An optimizer's step and a collective write what the log does not have.
void add_unwritten(Diagnosis& diagnosis, const Origin& origin,
                   std::span<const TensorFacts> tensors) {
  if (origin.context.optimizer_steps > 0 || has_peers()) return;
  Graph graph;
  for (const TensorFacts& tensor : tensors | std::views::filter(looks_like_stale_memory)) {
    const Value* writer = last_seen_writer_of(read_at_birth(graph, tensor, origin));
    if (writer == nullptr || writer->op->name != kToEmptyCall) continue;
    TensorFacts& unwritten = diagnosis.evidence.birth->unwritten.emplace(tensor);
    unwritten.name = name_of(tensor.storage);
    return diagnosis.relate(Relation::Unwritten, place_of(writer->trace.resolve()));
  }
}

// With deterministic algorithms on, torch fills new memory with NaN.
bool leaves_memory_uninitialised(const OpSite& site) {
  return site.op == "fill" &&
         (contains_any(site.called.function, {"empty", "resize", "skip_init"}) ||
          site.called.function.ends_with("Tensor"));
}

Compiled compiled_code_at(const Origin& birth) {
  if (birth.op->is(Family::CompiledGraph)) return Compiled::Fused;
  const auto runs_graph = [](const StackFrame& frame) {
    return contains(frame.file, "/torch/_functorch/_aot_autograd/");
  };
  const Stack stack = birth.context.live.resolve(Naming::LinesOnly);
  // A compiled backward may recompute a checkpoint, whose ops have lines of their own.
  const auto graph = std::ranges::find_if(stack | std::views::reverse, runs_graph).base();
  return graph == stack.begin() || has_blamable_frame(Frames(graph, stack.end()))
             ? Compiled::No
             : Compiled::OpByOp;
}

// A Function whose backward runs no ops returns values that the next node is the first to see.
std::optional<GraphClues::Function> function_behind(const Origin& birth, Edges roots) {
  const auto holds_it = [&](const Node& node) {
    const at::Tensor* leaf = leaf_of(node);
    if (leaf == nullptr)
      return birth.context.in_backward && node.sequence_nr() == birth.context.node_sequence;
    return leaf->grad().defined() && leaf->grad().has_storage() &&
           birth.holder.refers_to(storage_of(leaf->grad()));
  };
  // In backward, a parameter that was saved may hold the value as well as a gradient.
  if (birth.how != HowBorn::Outside || birth.doubt || birth.facts.result.is_parameter ||
      !is_scanning_ops())
    return std::nullopt;
  const NodePtr function = find_upstream(roots, holds_it, is_custom_function);
  const NodeTrace* metadata = function ? NodeTrace::of(*function) : nullptr;
  if (metadata == nullptr) return std::nullopt;
  return GraphClues::Function{function->name(), metadata->lineage, metadata->step};
}

void blame_function(Diagnosis& diagnosis, const Origin& origin,
                    const GraphClues::Function& function) {
  diagnosis.blame_backward({}, forward_stack(function.lineage, true));
  diagnosis.blame.op = function.name;
  diagnosis.blame.step = function.step;
  Birth& birth = *diagnosis.evidence.birth;
  birth.way = BirthWay::FunctionBackward;
  birth.site.node = function.name;
  birth.facts = origin.facts;
}

void add_computation(Diagnosis& diagnosis, const Origin& origin) {
  Birth& birth = *diagnosis.evidence.birth;
  birth.cause = cause_at(birth.site, origin, diagnosis.phase == Phase::Optimizer);
  if (birth.cause && is_at_zero(*birth.cause)) add_underflow(diagnosis, origin);
  add_unwritten(diagnosis, origin, origin.facts.operands);
  if (birth.compiled != Compiled::Fused) birth.facts = with_names(std::move(birth.facts));
  if (origin.cause_is_mask) {
    birth.mask = origin.cause->kind;
    diagnosis.relate(Relation::Mask, place_of(origin.cause->context));
  }
}

void add_candidates(Diagnosis& diagnosis, const Doubt& doubt) {
  Birth& birth = *diagnosis.evidence.birth;
  birth.way = BirthWay::Candidate;
  birth.facts = {};
  Candidates& candidates = birth.candidates.emplace(Candidates{.is_complete = !doubt.may_be_older});
  std::set lines{std::pair(diagnosis.blame.file, diagnosis.blame.line)};
  for (const Context& rival : doubt.rivals) {
    Place place = place_of(rival);
    if (!lines.emplace(place.file, place.line).second) continue;
    if (lines.size() > kMaxCandidates || !place.file) {
      ++candidates.unlisted;
    } else {
      diagnosis.relate(Relation::Candidate, std::move(place));
    }
  }
  candidates.lines = std::ssize(lines);
}

void blame_op(Diagnosis& diagnosis, const Origin& origin) {
  const Context& context = origin.context;
  blame_context(diagnosis, context);
  if (origin.op != nullptr && !origin.op->is_pseudo) diagnosis.blame.op = origin.op->name;
  diagnosis.evidence.lacks_forward_trace =
      !diagnosis.blame.file && context.in_backward && !context.node.trace;
  Birth& birth = *diagnosis.evidence.birth;
  birth.site = site_of(origin.op, context);
  birth.facts = origin.facts;
  if (origin.how == HowBorn::Computed) birth.compiled = compiled_code_at(origin);
  // The program's own code can run inside a graph that is not run again, and has lines of its own.
  if (birth.compiled != Compiled::No || context.second_run == SecondRunEnd::Wide ||
      context.second_run == SecondRunEnd::BadOnlyWide ||
      context.second_run == SecondRunEnd::TooOften)
    birth.second_run = context.second_run;
  if (origin.may_have_other_numbers) birth.second_run = SecondRunEnd::OtherNumbers;
  if (origin.doubt) {
    add_candidates(diagnosis, *origin.doubt);
    diagnosis.blame.op.reset();
  } else if (origin.how == HowBorn::Computed) {
    add_computation(diagnosis, origin);
  } else if (origin.how == HowBorn::Outside && birth.site.called.function == "setitem" &&
             birth.facts.result.shape.empty()) {
    birth.way =
        BirthWay::Literal;  // `x[i] = nan` wraps its number in a tensor that no op has made.
  } else if (origin.how == HowBorn::Outside) {
    birth.way = is_scanning_ops() ? BirthWay::Outside : BirthWay::Unwatched;
    birth.facts.result.name = name_of(origin.holder);
    add_unwritten(diagnosis, origin, {&origin.facts.result, 1});
  } else {
    birth.way = origin.kind == kNaN && leaves_memory_uninitialised(birth.site)
                    ? BirthWay::Uninitialised
                    : BirthWay::Literal;
  }
}

// The bad rows of the result, if it has a row for each sample and only a few are bad.
const Rows* rows_of_samples(const Origin& birth, const Batch& batch) {
  const TensorFacts& result = birth.facts.result;
  if (!result.census || result.shape.empty() || result.shape[0] != std::ssize(batch.indices))
    return nullptr;
  const Rows* rows = result.census->rows_with(birth.kind);
  const bool tells_rows_apart = rows != nullptr && rows->count == std::ssize(rows->first) &&
                                (rows->count < result.shape[0] || rows->count == 1);
  return tells_rows_apart ? rows : nullptr;
}

void add_samples(Diagnosis& diagnosis, const Origin& origin) {
  const Origin& birth = origin.blamed();
  const auto& note = birth.loader ? birth.loader : origin.loader;
  const auto& batch = birth.context.batch;
  if (note) {
    diagnosis.evidence.sample_basis = SampleBasis::Data;
    diagnosis.samples = note->samples;
  } else if (!batch || diagnosis.phase == Phase::Optimizer) {
    return;
  } else if (const Rows* rows =
                 birth.context.in_backward ? nullptr : rows_of_samples(birth, *batch)) {
    for (const auto row : rows->first) {
      diagnosis.samples.push_back(batch->indices[static_cast<std::size_t>(row)]);
    }
    // A vector may as well have a value for each feature, so its rows only come first in the batch.
    const bool is_vector = birth.facts.result.shape.size() == 1;
    diagnosis.evidence.sample_basis = is_vector ? SampleBasis::Batch : SampleBasis::Rows;
    for (std::int64_t row = 0; is_vector && row < std::ssize(batch->indices); ++row) {
      if (std::ranges::count(rows->first, row) == 0)
        diagnosis.samples.push_back(batch->indices[static_cast<std::size_t>(row)]);
    }
  } else {
    diagnosis.evidence.sample_basis = SampleBasis::Batch;
    diagnosis.samples = batch->all_indices();
  }
}

}  // namespace

GraphClues find_graph_clues(const Origin& origin, Edges roots) {
  return {origin.is_in_unselected_branch || is_in_unselected_branch(origin, roots),
          function_behind(origin.blamed(), roots)};
}

Diagnosis explain_birth(const Origin& origin, const GraphClues& clues) {
  const Origin& blamed = origin.blamed();
  Diagnosis diagnosis = start_diagnosis(ReportKind::NonFinite);
  diagnosis.evidence.birth = Birth{.kind = blamed.kind};
  if (blamed.how == HowBorn::Received) {
    diagnosis.evidence.birth->way = BirthWay::Received;
    diagnosis.blame.op = diagnosis.evidence.birth->site.op = blamed.op->name;
    diagnosis.blame.step = blamed.context.step;
    return diagnosis;
  }
  if (blamed.how == HowBorn::Untraced || blamed.how == HowBorn::Replayed) {
    diagnosis.evidence.birth->way =
        blamed.how == HowBorn::Untraced ? BirthWay::UntracedDevice : BirthWay::CapturedGraph;
    diagnosis.evidence.birth->facts = blamed.facts;
    return diagnosis;
  }
  if (blamed.loader && blamed.loader->from_worker) {
    const auto rank = diagnosis.blame.rank;
    diagnosis = *blamed.loader->from_worker;
    diagnosis.blame.rank = rank;
    diagnosis.evidence.birth->in_worker = true;
  } else if (clues.function) {
    blame_function(diagnosis, blamed, *clues.function);
  } else {
    blame_op(diagnosis, blamed);
  }
  Birth& birth = *diagnosis.evidence.birth;
  birth.in_unselected_branch = clues.in_unselected_branch;
  birth.has_left_worker = blamed.loader && blamed.loader->has_left_worker;
  if (const auto source = blamed.loader ? blamed.loader->source : nullptr;
      source && source->sample_line && birth.way == BirthWay::Outside &&
      (birth.has_left_worker || is_loaders_own(blamed.context.live.resolve(Naming::LinesOnly))))
    diagnosis.relate(Relation::Sample, *source->sample_line);
  if (birth.in_worker) {
    birth.moment
        .reset();  // A worker runs ahead of the loop, and does not know how far that has come.
  } else if (const Context& context = blamed.context; context.backward_calls > 0 && !blamed.doubt) {
    birth.moment = {context.in_counted_pass, context.backward_calls, context.optimizer_steps};
  }
  if (&blamed != &origin) {
    birth.became_nan = site_of(origin.op, origin.context);
    diagnosis.relate(Relation::BecameNan, place_of(origin.context));
  }
  if (!blamed.doubt) add_samples(diagnosis, origin);
  return diagnosis;
}

std::optional<Cause> cause_of(const Origin& origin) {
  const Origin& birth = origin.blamed();
  if (birth.how != HowBorn::Computed || birth.doubt) return std::nullopt;
  // No line is looked up here, so this knows only the causes that need no function's name.
  const OpSite site =
      site_of(birth.op, {.is_derivative = birth.context.in_backward}, birth.context.node_name);
  return find_cause(
      {site, birth.op->has(kInfIsOverflow), birth.facts, birth.kind, birth.cause_is_mask});
}

}  // namespace torchblame::detail
