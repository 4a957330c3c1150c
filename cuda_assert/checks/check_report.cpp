#include "cuda_assert/checks/check_report.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "anomaly/autograd/node_trace.h"
#include "anomaly/base/switches.h"
#include "anomaly/explain/locate.h"
#include "anomaly/observer/cuts.h"
#include "anomaly/tensors/tensors.h"
#include "exceptions/text.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxMessage = 4096;

// A condition has no node, but the observer knows the one that it was computed from.
Trace forward_trace_of(const at::Tensor& tensor) {
  if (Trace own = trace_of_node_behind(tensor)) return own;
  if (!is_scanning_ops()) return {};
  for (Cut& cut : cuts_of(tensor)) {
    if (cut.source) return std::move(cut.source);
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

std::string failure_text(const CheckInfo& check, const CheckFailure& failure) {
  if (check.rule) {
    return bad_index_text(*check.rule, check.shape, failure.first,
                          integer_of(failure.values[0], check.operands[0].type));
  }
  if (failure.dropped > 0) {
    return fmt::format("the last of {} that came too fast for their details to be kept",
                       counted(static_cast<std::int64_t>(failure.dropped), "failure"));
  }
  if (check.shape.empty()) return "it does not hold";
  return fmt::format("{} of {} elements fail, the first at {}", failure.count,
                     c10::multiply_integers(check.shape),
                     list_text(unravel(failure.first, check.shape)));
}

}  // namespace

CheckInfo describe_check(const CheckRequest& request, std::span<const at::Tensor> checked,
                         c10::IntArrayRef shape) {
  CheckInfo check{.message = std::string(request.message.substr(0, kMaxMessage)),
                  .on_fail = request.on_fail,
                  .traced_line = request.traced_line,
                  .trace = Trace::capture(),
                  .step = thread_state().step,
                  .shape = c10::DimVector(shape),
                  .device = checked.front().device()};
  for (const at::Tensor& tensor : checked) {
    if (!check.forward && !request.traced_line) check.forward = forward_trace_of(tensor);
  }
  return check;
}

Report explain_check(const CheckInfo& check, const CheckFailure& failure) {
  Report report;
  const Stack stack = check.trace.resolve();
  if (check.traced_line) {
    report.blame = blame_compiled(*check.traced_line, stack);
  } else {
    blame_stack(report, stack);
    report.blame.phase = has_role(stack, Role::BackwardEntry) ? "backward" : phase_of(stack);
  }
  report.blame.label = failure_text(check, failure);
  report.blame.step = check.step;
  report.blame.rank = frontend().rank();
  if (check.rule) {
    report.kind = "device_fault";
    report.blame.op = check.op->name;
    report.message =
        fmt::format("an index was out of range in {} on {}", check.op->stem, check.device.str());
  } else {
    report.kind = "check";
    report.message = check.message.empty() ? "a check failed" : "a check failed: " + check.message;
  }
  report.message += position_text(report.blame);
  if (!check.rule && !check.operands.empty() && failure.dropped == 0) {
    std::vector<std::string> values;
    for (std::size_t i = 0; i < check.operands.size(); ++i) {
      const auto& [name, type] = check.operands[i];
      values.push_back(fmt::format("{} = {}", name, value_text(failure.values.at(i), type)));
    }
    for (const auto& [name, value] : check.keywords) {
      std::visit([&](auto each) { values.push_back(fmt::format("{} = {}", name, each)); }, value);
    }
    report.facts.push_back(fmt::format("there: {}", fmt::join(values, ", ")));
  }
  relate(report, place_of(check.forward.resolve(), "the checked values were computed here"));
  if (check.is_captured) {
    report.notes.emplace_back(
        "It failed in a CUDA graph, so the trace is from the time of capture.");
  }
  return report;
}

std::string sketch_check(const CheckInfo& check, const CheckFailure& failure) {
  const std::string place =
      check.traced_line ? fmt::format("  {}:{}\n", printable(check.traced_line->file.value_or("")),
                                      check.traced_line->line.value_or(0))
                        : check.trace.sketch();
  return fmt::format("torchblame: {} failed on {}: {}\n{}",
                     check.rule ? check.op->stem : "the check \"" + printable(check.message) + "\"",
                     check.device.str(), failure_text(check, failure), place);
}

void deliver_now(const CheckInfo& check, const CheckFailure& failure) {
  if (check.on_fail != OnFail::Warn) throw CheckError(explain_check(check, failure));
  frontend().warn(explain_check(check, failure));
}

}  // namespace torchblame::detail
