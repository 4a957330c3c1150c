#include "anomaly/session/native_frontend.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/nn/module.h>

#include <iostream>
#include <utility>

#include "anomaly/base/blocks.h"
#include "anomaly/base/frontend.h"
#include "anomaly/base/per_thread.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/tensors/tensors.h"
#include "exceptions/wording/tensor_text.h"

namespace torchblame::detail {
namespace {

struct OpenStep {
  const torch::nn::Module* model;
  Step::Batch batch;
};

struct Steps {
  std::vector<OpenStep> open;
};

struct NamedState {
  StateTensor state;
  std::string path;
};

// The parameters and buffers of the model of the innermost step.
std::vector<NamedState> native_step_state() {
  const auto& open = per_thread<Steps>().open;
  if (open.empty() || open.back().model == nullptr) return {};
  std::vector<NamedState> state;
  for (const auto& item : open.back().model->named_parameters()) {
    state.emplace_back(StateTensor{item.value(), TensorRole::Parameter}, item.key());
  }
  for (const auto& item : open.back().model->named_buffers()) {
    state.emplace_back(StateTensor{item.value(), TensorRole::Buffer}, item.key());
  }
  return state;
}

class NativeFrontend final : public Frontend {
 public:
  bool is_native() const override { return true; }

  std::vector<StateTensor> state() override {
    std::vector<StateTensor> tensors;
    for (const NamedState& named : native_step_state()) tensors.push_back(named.state);
    return tensors;
  }

  std::optional<Name> name_of(const void* storage, bool /*may_search*/) override {
    for (const NamedState& named : native_step_state()) {
      if (storage_of(named.state.tensor) != storage) continue;
      return Name{named.state.role, named.path};
    }
    return std::nullopt;
  }

  std::optional<std::string> batch_summary() override {
    const auto& open = per_thread<Steps>().open;
    if (open.empty() || open.back().batch.empty()) return std::nullopt;
    std::vector<std::string> entries;
    for (const auto& [name, tensor] : open.back().batch) {
      if (tensor.defined()) entries.push_back(name + ": " + tensor_text(facts_of(tensor, "", 0)));
    }
    return fmt::format("{{{}}}", fmt::join(entries, ", "));
  }

  void warn(const Report& report) override {
    std::cerr << "torchblame: " + to_string(report) + "\n";
  }
};

[[maybe_unused]] const bool has_frontend = (set_frontend(&immortal<NativeFrontend>()), true);

}  // namespace

void open_native_step(const torch::nn::Module* model, std::optional<std::int64_t> index,
                      Step::Batch batch) {
  per_thread<Steps>().open.push_back({model, std::move(batch)});
  open_thread_block(Block::Kind::Step, index);
}

void close_native_step() {
  close_thread_block(Block::Kind::Step);
  per_thread<Steps>().open.pop_back();
}

void add_native_module_calls(Diagnosis& diagnosis, Frames stack) {
  const auto& failed = diagnosis.evidence.failed_op;
  for (const TensorFacts& operand : failed ? failed->facts.operands : std::vector<TensorFacts>()) {
    if (!operand.name) continue;
    const auto dot = operand.name->path.rfind('.');
    diagnosis.blame.module = operand.name->path.substr(0, dot == std::string::npos ? 0 : dot);
  }
  auto& calls = diagnosis.evidence.native_calls.emplace();
  for (const StackFrame& frame : stack) {
    if (frame.role == Role::ModuleCall) calls.push_back(frame.function);
  }
}

}  // namespace torchblame::detail
