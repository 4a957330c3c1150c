#include "cuda_assert/checks/check_report.h"

#include <fmt/format.h>

#include <utility>

#include "anomaly/alarms/deliver.h"
#include "anomaly/base/blocks.h"
#include "anomaly/explain/locate.h"
#include "anomaly/explain/make_report.h"
#include "anomaly/explain/operands.h"
#include "anomaly/graph/cuts.h"
#include "anomaly/graph/trail.h"
#include "anomaly/record/node_trace.h"
#include "anomaly/stacks/sketch.h"
#include "anomaly/tensors/tensors.h"
#include "exceptions/report/text.h"
#include "exceptions/wording/check_text.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxMessage = 4096;

// A condition has no node, but the log knows the value with a graph that it was computed from.
Trace forward_trace_of(const CheckInfo& check) {
  if (check.forward || check.traced_line || check.checked.storage == nullptr) return check.forward;
  Graph graph;
  const Value* condition = last_seen_writer_of(graph.read_of(check.checked));
  for (const Cut& cut :
       condition == nullptr ? std::vector<Cut>() : nearest_cuts(graph, *condition)) {
    for (const Value* input : cut.value->inputs) {
      // A custom Function's result has the line of the last op inside it.
      const bool is_function = input->source == Source::Function && !input->inputs.empty();
      if (const Trace& trace = (is_function ? input->inputs[0] : input)->trace;
          input->has_graph && trace)
        return trace;
    }
  }
  return {};
}

std::int64_t integer_of(std::uint64_t bits, c10::ScalarType type) {
  return type == c10::kLong ? static_cast<std::int64_t>(bits) : static_cast<std::int32_t>(bits);
}

std::string value_text(std::uint64_t bits, c10::ScalarType type) {
  if (type == c10::kBool) return bits != 0 ? "True" : "False";
  if (type == c10::kLong) return std::to_string(integer_of(bits, type));
  const double value = decode(type, bits);
  if (!std::isfinite(value)) return number_text(value);
  // In full: a value that is out of range by one bit must not look as if it were inside.
  return c10::isFloatingType(type) && type != c10::kDouble
             ? fmt::format("{}", static_cast<float>(value))
             : fmt::format("{}", value);
}

std::vector<NamedValue> values_at_failure(const CheckInfo& check, const CheckFailure& failure) {
  std::vector<NamedValue> values;
  if (failure.dropped > 0) return values;
  for (const auto& [name, type] : check.operands) {
    values.push_back({name, value_text(failure.values.at(values.size()), type)});
  }
  for (const auto& [name, value] : check.keywords) {
    values.push_back({name, std::visit([](auto each) { return fmt::to_string(each); }, value)});
  }
  return values;
}

// This takes no lock, as an aborting process calls it too.
void add_failure(Evidence& evidence, const CheckInfo& check, const CheckFailure& failure) {
  const std::vector<std::int64_t> shape(check.shape.begin(), check.shape.end());
  if (check.index_limit) {
    evidence.failed_op =
        FailedOp{.op = check.op->stem,
                 .bad_index = BadIndex{*check.index_limit, unravel(failure.first, shape),
                                       integer_of(failure.values[0], check.operands[0].type)},
                 .site = {.op = check.op->stem, .family = check.op->family}};
  } else {
    evidence.check = CheckFacts{.message = check.message,
                                .shape = shape,
                                .failures = static_cast<std::int64_t>(failure.count),
                                .first = unravel(failure.first, shape),
                                .values = values_at_failure(check, failure),
                                .dropped = static_cast<std::int64_t>(failure.dropped),
                                .demands_finite = check.demands_finite};
  }
  if (!check.device.is_cpu())
    evidence.device = DeviceFacts{.name = check.device.str(), .in_graph = check.is_captured};
}

}  // namespace

CheckInfo describe_check(const CheckRequest& request, std::span<const at::Tensor> checked,
                         c10::IntArrayRef shape) {
  CheckInfo check{.message = std::string(request.message.substr(0, kMaxMessage)),
                  .on_fail = request.on_fail,
                  .traced_line = request.traced_line,
                  .trace = Trace::capture(),
                  .step = current_step(),
                  .shape = c10::DimVector(shape),
                  .device = checked.front().device()};
  for (const at::Tensor& tensor : checked) {
    if (!check.forward && !request.traced_line) check.forward = trace_of_node_behind(tensor);
  }
  check.checked = seen_now(checked.front());
  return check;
}

Diagnosis explain_check(const CheckInfo& check, const CheckFailure& failure) {
  Diagnosis diagnosis =
      start_diagnosis(check.index_limit ? ReportKind::DeviceFault : ReportKind::Check);
  if (check.traced_line) {
    blame_traced_line(diagnosis, *check.traced_line, check.trace.resolve());
  } else {
    blame_running_line(diagnosis, check.trace.resolve());
  }
  diagnosis.blame.step = check.step;
  if (check.op != nullptr) diagnosis.blame.op = check.op->name;
  add_failure(diagnosis.evidence, check, failure);
  if (check.index_limit && check.checked.storage != nullptr) {
    TensorFacts indices = facts_of(check.checked.form);
    indices.argument = check.index_limit->argument;
    if (check.batch)
      add_samples_of_index(diagnosis, *check.batch, indices.shape,
                           diagnosis.evidence.failed_op->bad_index->position);
    add_offenders(diagnosis, {{{std::move(indices), Property::Value}, check.checked}});
  }
  diagnosis.relate(Relation::CheckedValues, place_of(forward_trace_of(check).resolve()));
  return diagnosis;
}

std::string sketch_check(const CheckInfo& check, const CheckFailure& failure) {
  const std::string place =
      check.traced_line ? fmt::format("  {}:{}\n", printable(check.traced_line->file.value_or("")),
                                      check.traced_line->line.value_or(0))
                        : sketch_text(check.trace);
  Evidence evidence;
  add_failure(evidence, check, failure);
  return fmt::format("torchblame: {}\n{}", check_headline(evidence), place);
}

void deliver_now(const CheckInfo& check, const CheckFailure& failure) {
  deliver(make_report(explain_check(check, failure)),
          check.on_fail == OnFail::Warn ? Channel::Warn : Channel::Raise);
}

}  // namespace torchblame::detail
