#include "anomaly/explain/births.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "anomaly/autograd/node_trace.h"
#include "anomaly/base/frontend.h"
#include "anomaly/base/switches.h"
#include "anomaly/explain/locate.h"
#include "exceptions/hints.h"
#include "exceptions/text.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxOperandLines = 6;
constexpr std::size_t kMaxSamplesShown = 8;

std::optional<Cause> cause_of(const Origin& birth, bool in_optimizer) {
  if (birth.how != HowBorn::Computed) return std::nullopt;
  return find_cause({birth.op->stem, birth.op->family, row_of_node(birth.context.node_name).family,
                     birth.op->has(kOverflows), birth.facts, birth.kind, birth.cause_is_mask,
                     in_optimizer});
}

std::string op_text(const Origin& origin) {
  const std::string& op = origin.op->stem;
  const std::string& node = origin.context.node_name;
  return node.empty() ? op : fmt::format("{} in {}", op, node);
}

auto ran(const Origin& origin) {
  return [sequence = origin.context.node_sequence](const Node& node) {
    return node.sequence_nr() == sequence;
  };
}

// 0 * inf or 0 / 0 in backward, where the zero is the gradient of a branch that was left out.
bool is_in_unselected_branch(const Origin& origin, Edges roots) {
  const auto is_zero = [](const TensorFacts& operand) { return operand.witness == 0.0; };
  const auto selects = [](const Node& node) {
    const Family family = row_of_node(node.name()).family;
    return family == Family::Where || family == Family::MaskedFill;
  };
  const auto& operands = origin.facts.operands;
  return origin.kind == kNaN && origin.context.in_backward && !operands.empty() &&
         is_zero(operands.front()) && find_upstream(roots, ran(origin), selects);
}

bool ran_in_compiled_graph(const Origin& birth) {
  return std::ranges::any_of(birth.context.live.resolve(Naming::LinesOnly),
                             [](const StackFrame& frame) {
                               return contains(frame.file, "/torch/_functorch/_aot_autograd/");
                             });
}

void describe_computed(Report& report, const Origin& birth) {
  const auto cause = cause_of(birth, report.blame.phase == "optimizer");
  // An overflow goes both ways, unless the other sign is a mask's.
  const bool both_signs = birth.kind != kNaN && birth.facts.result.census &&
                          std::ranges::all_of(birth.facts.operands, [](const TensorFacts& operand) {
                            return operand.census && operand.census->kinds() == 0;
                          });
  report.blame.label =
      damage_text(birth.facts.result, both_signs ? kInfs : Kinds{birth.kind}, "became");
  report.message = cause ? cause->phrase : op_text(birth);
  if (!birth.context.node_name.empty()) {
    report.facts.push_back("in the backward pass: " + op_text(birth));
  }
  std::ranges::move(operand_lines(birth.facts), std::back_inserter(report.facts));
  if (cause) report.help.push_back(cause->help);
  if (birth.cause_is_mask) {
    relate(report,
           brief(place_of(birth.cause->context, fmt::format("the {} of the mask comes from here",
                                                            kinds_text(birth.cause->kind)))));
  }
  const bool is_fused = birth.op->family == Family::CompiledGraph;
  if (is_fused)
    report.facts.clear();  // The inputs of a whole graph say nothing about one op in it.
  if (is_fused || ran_in_compiled_graph(birth)) report.help.push_back(replay_help());
}

void describe_arrival(Report& report, const Origin& birth) {
  const TensorFacts& holder = birth.facts.result;
  const std::string name = name_or(birth.holder, "");
  report.message = name.empty()
                       ? fmt::format("a {} that arrived from outside", kinds_text(birth.kind))
                       : fmt::format("a {} that arrived in {}", kinds_text(birth.kind), name);
  report.blame.label = damage_text(holder, birth.kind, "arrived as");
  report.facts.push_back(
      fmt::format("{}: {}", name.empty() ? holder.name : name, tensor_text(holder)));
  if (is_scanning_ops()) {
    report.notes.emplace_back(
        "No watched op made this value, and this is the first line that used it: it was loaded, "
        "or computed outside torch or before watching began.");
  } else {
    report.message = "a value that was made while no op was watched";
    report.help.emplace_back(
        "run this under torchblame.detect_anomaly() to find where it was born");
  }
}

// A Function whose backward runs no ops returns values that the next node is the first to see.
bool blame_custom_function(Report& report, const Origin& birth, Edges roots) {
  const auto holds_it = [&](const Node& node) {
    const at::Tensor* leaf = leaf_of(node);
    if (leaf == nullptr) return birth.context.in_backward && ran(birth)(node);
    return leaf->grad().defined() && leaf->grad().has_storage() &&
           leaf->grad().storage().unsafeGetStorageImpl() == birth.holder.address();
  };
  // In backward, a tensor that was saved may hold it as well as a gradient.
  if (birth.facts.result.parameter || !is_scanning_ops()) return false;
  const NodePtr function = find_upstream(roots, holds_it, is_custom_function);
  const NodeTrace* metadata = function ? NodeTrace::of(*function) : nullptr;
  if (metadata == nullptr) return false;
  blame_backward(report, {}, forward_stack(metadata->lineage, true));
  report.blame.op = function->name();
  report.blame.step = metadata->step;
  report.blame.rank = frontend().rank();
  report.blame.label =
      "in its gradient, " + damage_text(birth.facts.result, birth.kind, "came back as");
  report.message = function->name();
  return true;
}

void describe_samples(Report& report, const Origin& origin) {
  const Origin& birth = origin.blamed();
  const auto& note = birth.loader ? birth.loader : origin.loader;
  std::string_view lead = "From the data at";
  if (note) {
    report.samples = note->samples;
  } else if (const auto& batch = birth.context.batch; batch && report.blame.phase != "optimizer") {
    report.samples = batch->indices;
    lead = "The batch held";
    const TensorFacts& result = birth.facts.result;
    if (result.census && result.shape.size() > 1 && result.census->row_count > 0 &&
        result.shape[0] == std::ssize(batch->indices) &&
        result.census->row_count == std::ssize(result.census->rows) && !birth.context.in_backward) {
      lead = "If rows are samples, that is";
      report.samples.clear();
      for (const auto row : result.census->rows) {
        report.samples.push_back(batch->indices[static_cast<std::size_t>(row)]);
      }
    }
  }
  const std::span<const std::string> samples = report.samples;
  if (samples.empty()) return;
  const std::size_t shown = std::min(samples.size(), kMaxSamplesShown);
  report.notes.push_back(fmt::format(
      "{} dataset {} {}{}.", lead, samples.size() == 1 ? "index" : "indices",
      fmt::join(samples.first(shown), ", "),
      shown < samples.size() ? fmt::format(" and {} more", samples.size() - shown) : ""));
}

void describe_place(Report& report, const Origin& birth, Edges roots) {
  if (birth.loader && birth.loader->from_worker) {
    report = *birth.loader->from_worker;
    report.blame.rank = frontend().rank();
    report.notes.emplace_back("This line ran in a DataLoader worker.");
    return;
  }
  if (birth.how == HowBorn::Received) {
    report.remote = true;
    report.blame.op = birth.op->name;
    report.blame.step = birth.context.step;
    report.blame.rank = frontend().rank();
    report.message = "another rank: it arrived through a collective, " + birth.op->name;
    return;
  }
  if (birth.how == HowBorn::Outside && blame_custom_function(report, birth, roots)) return;
  blame_context(report, birth.context);
  if (birth.op != nullptr && !birth.op->is_pseudo) {
    report.blame.op = birth.op->name;
  }
  if (birth.how == HowBorn::Computed) {
    describe_computed(report, birth);
  } else if (birth.how == HowBorn::Outside) {
    describe_arrival(report, birth);
  } else {
    report.message = fmt::format("a {} that the program put there", kinds_text(birth.kind));
    report.blame.label = fmt::format("{} was written here", kinds_text(birth.kind));
  }
  if (!report.blame.file && birth.context.in_backward && !birth.context.node.trace) {
    note_missing_trace(report);
  }
}

}  // namespace

Report describe_birth(const Origin& origin, Edges roots) {
  const Origin& birth = origin.blamed();
  Report report;
  describe_place(report, birth, roots);
  report.kind = "non_finite";
  if (&birth != &origin && !report.remote) {
    relate(report,
           brief(place_of(origin.context, fmt::format("{} turned {} into NaN", op_text(origin),
                                                      kinds_text(birth.kind)))));
  }
  if (is_in_unselected_branch(origin, roots)) report.help = {unselected_branch_help()};
  if (!report.remote) describe_samples(report, origin);
  return report;
}

bool may_be_overflow(const Origin& origin) {
  const auto cause = cause_of(origin.blamed(), false);
  return !cause || cause->is_overflow;
}

Place brief(Place place) {
  place.source.reset();
  place.column.reset();
  place.end_column.reset();
  return place;
}

std::string name_or(const WeakStorage& storage, std::string otherwise) {
  const auto name = storage.is_alive() ? frontend().name_of(storage.address()) : std::nullopt;
  return name ? name->role + " " + name->path : std::move(otherwise);
}

std::vector<std::string> operand_lines(const OpFacts& facts) {
  std::vector<std::string> lines;
  for (const TensorFacts& operand : facts.operands) {
    if (lines.size() == kMaxOperandLines) {
      lines.push_back(fmt::format("and {} more", facts.operands.size() - kMaxOperandLines));
      break;
    }
    const std::string name = name_or(operand.parameter, "");
    const bool shows_witness = operand.witness && !operand.is_number &&
                               (!operand.census || operand.census->min != operand.census->max ||
                                operand.census->kinds() != 0);
    lines.push_back(fmt::format(
        "{}{}: {}{}", operand.name == "self" ? "input" : operand.name,
        name.empty() ? "" : " (" + name + ")", tensor_text(operand),
        shows_witness ? "; " + number_text(*operand.witness) + " at the first bad value" : ""));
  }
  return lines;
}

}  // namespace torchblame::detail
