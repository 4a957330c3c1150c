#include "anomaly/record/second_run.h"

#include <ATen/ThreadLocalState.h>
#include <ATen/record_function.h>
#include <c10/core/impl/PythonDispatcherTLS.h>

#include <algorithm>
#include <utility>

#include "anomaly/base/thread_state.h"
#include "anomaly/tensors/tensors.h"

namespace torchblame::detail {
namespace {

// The engine's own threads would not know that they are in a second run, so it gets to use none.
void reset_torchs_state() {
  c10::AutogradState::set_tls_state({/*grad_mode=*/false, /*inference_mode=*/false,
                                     /*fw_grad_mode=*/true, /*multithreading_enabled=*/false});
  c10::impl::TorchDispatchModeTLS::set_state({});
  c10::impl::PythonDispatcherTLS::reset_state();
  at::impl::PythonTorchFunctionTLS::set_state({});
  at::SavedTensorDefaultHooks::set_tls_state({});
  at::functorch::functorchTLSAccessor().reset();
  c10::impl::_force_tls_local_dispatch_key_set(c10::impl::PODLocalDispatchKeySet{});
}

}  // namespace

struct SecondRun::Isolation {
  Isolation(SecondRun& run, ThreadState& thread, bool is_surveyed)
      : running(thread.second_run, &run),
        unobserved(thread.unobserved_depth, 0),
        backward(thread.backward_depth, 0),
        updating(thread.is_updating, false),
        too_long(thread.is_journal_too_long, false),
        observed_op(thread.observed_op, 0),
        verdict(thread.before_next_write, nullptr),
        batch(thread.batch, run.forward_.batch) {
    if (!is_surveyed) surveying.emplace(thread.surveying, Surveying::Off);
    reset_torchs_state();
  }

  at::ThreadLocalStateGuard restored{at::ThreadLocalState()};
  at::DisableRecordFunctionGuard unprofiled;
  NodePtr outer_node = torch::autograd::get_current_node();
  Replaced<SecondRun*> running;
  Replaced<int> unobserved;
  Replaced<int> backward;
  Replaced<bool> updating;
  Replaced<bool> too_long;
  Replaced<std::uint64_t> observed_op;
  std::optional<Replaced<Surveying>> surveying;
  Replaced<std::function<void()>> verdict;
  Replaced<std::shared_ptr<const Batch>> batch;
};

SecondRun::SecondRun(Context forward, Context backward, std::span<const at::Generator> generators,
                     std::span<const at::Tensor> operands, bool is_surveyed)
    : forward_(std::move(forward)), backward_(std::move(backward)) {
  for (const at::Generator& generator : generators) generators_.push_back(generator.clone());
  for (const at::Tensor& operand : operands) {
    if (operand.defined()) storages_.insert(storage_of(operand));
  }
  isolation_ = std::make_unique<Isolation>(*this, thread_state(), is_surveyed);
}

SecondRun::~SecondRun() = default;

void SecondRun::backdate(Context& context) const {
  const Context& first = context.in_backward ? backward_ : forward_;
  context.step = first.step;
  context.batch = forward_.batch;
  context.backward_calls = first.backward_calls;
  context.optimizer_steps = first.optimizer_steps;
  context.in_counted_pass = context.in_backward && first.in_counted_pass;
  context.second_run = backward_.second_run;
}

bool SecondRun::is_outer_node(const NodePtr& node) const {
  return node == isolation_->outer_node;
}

bool SecondRun::must_not_write(const at::Tensor& tensor) const {
  return storages_.contains(storage_of(tensor));
}

const at::Generator& SecondRun::generator_for(c10::Device device) {
  const auto found = std::ranges::find(generators_, device, &at::Generator::device);
  if (found == generators_.end()) refuse(SecondRunEnd::Draws);
  return *found;
}

void SecondRun::refuse(SecondRunEnd reason) {
  refusal_ = reason;
  TORCH_CHECK(false, "torchblame does not run this op again");
}

}  // namespace torchblame::detail
