#include "exceptions/wording/check_text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "exceptions/report/text.h"
#include "exceptions/wording/birth_text.h"
#include "exceptions/wording/error_text.h"
#include "exceptions/wording/offender_text.h"
#include "exceptions/wording/tensor_text.h"

namespace torchblame::detail {
namespace {

std::string demand_text(const CheckFacts& check) {
  return check.demands_finite ? "the tensor is finite" : check.message;
}

std::string failure_text(const CheckFacts& check) {
  if (const auto& range = check.range) {
    return fmt::format("{} is {}, outside its range [{}, {}]", range->subject, range->value,
                       range->low ? std::to_string(*range->low) : "-inf",
                       range->high ? std::to_string(*range->high) : "inf");
  }
  if (check.dropped > 0) {
    return fmt::format("the last of {} that came too fast for their details to be kept",
                       counted(check.dropped, "failure"));
  }
  if (check.shape.empty()) return "it does not hold";
  return fmt::format("{} of {} elements fail, the first at {}", check.failures,
                     TensorFacts{.shape = check.shape}.numel(), list_text(check.first));
}

void word_device(Draft& draft, const DeviceFacts& device) {
  if (device.in_graph)
    draft.notes.emplace_back(
        "It failed in a CUDA graph, so the trace is from the time of capture.");
  if (device.state == DeviceFacts::State::Dead) {
    draft.notes.emplace_back(
        "The CUDA context is dead: every later CUDA call fails, and the process must restart.");
  } else if (device.state == DeviceFacts::State::Usable) {
    draft.notes.push_back(fmt::format(
        "It ran on {}, which is still usable. Work queued after it has run too.", device.name));
  }
}

}  // namespace

void word_check(Draft& draft, const Diagnosis& diagnosis) {
  const CheckFacts& check = diagnosis.evidence.check.value();
  draft.label = failure_text(check);
  draft.message =
      demand_text(check).empty() ? "a check failed" : "a check failed: " + demand_text(check);
  if (check.range) draft.message += ": " + draft.label;
  draft.message += position_text(diagnosis.blame);
  std::vector<std::string> values;
  for (const auto& [name, value] : check.values) values.push_back(name + " = " + value);
  if (!values.empty()) draft.facts.push_back(fmt::format("there: {}", fmt::join(values, ", ")));
  if (diagnosis.evidence.device) word_device(draft, *diagnosis.evidence.device);
}

void word_device_fault(Draft& draft, const Diagnosis& diagnosis) {
  const DeviceFacts& device = diagnosis.evidence.device.value();
  if (const auto& failed = diagnosis.evidence.failed_op) {
    draft.message = fmt::format("an index was out of range in {} on {}", failed->op, device.name);
    draft.label = bad_index_text(failed->bad_index.value());
    word_offenders(draft, diagnosis.evidence);
    word_samples(draft, diagnosis);
  } else if (const auto& birth = diagnosis.evidence.birth) {
    draft.message =
        fmt::format("a kernel on {} rejected a {} from {}", device.name,
                    kinds_text(diagnosis.evidence.error.value().rejected), birth_phrase(*birth));
    word_birth(draft, diagnosis);
  } else {
    draft.message = "a kernel that was launched earlier has failed";
    draft.help.emplace_back("run again with CUDA_LAUNCH_BLOCKING=1 to stop at the launch itself");
  }
  draft.message += position_text(diagnosis.blame);
  word_device(draft, device);
}

std::string check_headline(const Evidence& evidence) {
  const std::string& device = evidence.device.value().name;
  if (const auto& failed = evidence.failed_op) {
    return fmt::format("{} failed on {}: {}", failed->op, device,
                       bad_index_text(failed->bad_index.value()));
  }
  const CheckFacts& check = evidence.check.value();
  return fmt::format("the check \"{}\" failed on {}: {}", printable(demand_text(check)), device,
                     failure_text(check));
}

}  // namespace torchblame::detail
