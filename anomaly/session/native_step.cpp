#include "anomaly/session/native_step.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/nn/module.h>

#include <utility>

#include "anomaly/base/thread_state.h"
#include "anomaly/session/native_errors.h"
#include "anomaly/tensors/tensors.h"
#include "torchblame/anomaly.h"

namespace torchblame {
namespace detail {
namespace {

struct OpenStep {
  const torch::nn::Module* model;
  Step::Batch batch;
  std::optional<std::int64_t> outer_index;
};

struct Steps {
  std::vector<OpenStep> open;
};

}  // namespace

std::vector<NamedState> native_step_state() {
  const auto& open = per_thread<Steps>().open;
  if (open.empty() || open.back().model == nullptr) return {};
  std::vector<NamedState> state;
  for (const auto& item : open.back().model->named_parameters()) {
    state.emplace_back(StateTensor{item.value(), StateRole::Parameter}, item.key());
  }
  for (const auto& item : open.back().model->named_buffers()) {
    state.emplace_back(StateTensor{item.value(), StateRole::Buffer}, item.key());
  }
  return state;
}

void add_native_step_context(Report& report, Frames stack, const OpFacts* operands) {
  for (const TensorFacts& operand :
       operands != nullptr ? operands->operands : std::vector<TensorFacts>()) {
    const auto name =
        operand.parameter == nullptr ? std::nullopt : host().name_of(operand.parameter);
    if (!name) continue;
    const auto dot = name->path.rfind('.');
    report.blame.module = name->path.substr(0, dot == std::string::npos ? 0 : dot);
  }
  std::vector<std::string> calls;
  for (const StackFrame& frame : stack) {
    if (frame.role == Role::ModuleCall) calls.push_back(frame.function);
  }
  report.notes.push_back(calls.empty() ? "No module was being called."
                                       : fmt::format("modules: {}", fmt::join(calls, " > ")));
  const auto& open = per_thread<Steps>().open;
  if (open.empty() || open.back().batch.empty()) return;
  std::vector<std::string> entries;
  for (const auto& [name, tensor] : open.back().batch) {
    if (tensor.defined()) entries.push_back(name + ": " + tensor_text(facts_of(tensor, "", 0)));
  }
  report.notes.push_back(fmt::format("batch: {{{}}}", fmt::join(entries, ", ")));
}

}  // namespace detail

Step::Step(const torch::nn::Module* model, std::optional<std::int64_t> index, Batch batch) {
  detail::trace_native_errors();
  detail::per_thread<detail::Steps>().open.push_back(
      {model, std::move(batch), std::exchange(detail::thread_state().step, index)});
}

Step::~Step() {
  if (std::uncaught_exceptions() > exceptions_) detail::explain_native_error_in_flight();
  auto& open = detail::per_thread<detail::Steps>().open;
  detail::thread_state().step = open.back().outer_index;
  open.pop_back();
}

}  // namespace torchblame
