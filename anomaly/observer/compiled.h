#pragma once

#include <ATen/core/ivalue.h>

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "anomaly/observer/observer.h"
#include "anomaly/record/compiled_call.h"

// A call of a kept graph is observed as one op, and so is the call of its backward.

namespace torchblame::detail {

/// Keeps a call that is about to run. `inputs` has a tensor or a number for each of the graph's.
std::shared_ptr<CompiledCall> keep_call(std::shared_ptr<KeptGraph> graph,
                                        std::span<const c10::IValue> inputs);

/// Spans a forward call that has no refusal.
class ForwardObservation {
 public:
  ForwardObservation(CompiledCall& kept, std::span<const c10::IValue> inputs, ThreadState& thread);

  /// `outputs` has an undefined tensor for each that is none. If the call has made a `node`, its
  /// small inputs are kept alive for as long as `kept` is.
  void finish(std::span<const at::Tensor> outputs, const Node* node);

 private:
  CompiledCall& kept_;
  std::span<const c10::IValue> inputs_;
  ThreadState& thread_;
  Call call_;
  std::optional<Observation> observation_;
};

/// A gradient that comes into a compiled backward, with the position of the output that it is of.
struct IncomingGradient {
  at::Tensor tensor;
  std::optional<std::size_t> output;
};

/// Spans the backward of a forward call that was observed.
class BackwardObservation {
 public:
  BackwardObservation(std::shared_ptr<const CompiledCall> forward,
                      std::span<const IncomingGradient> incoming);

  const CompiledCall& call() const { return *kept_; }
  void finish(std::span<const at::Tensor> gradients, ThreadState& thread);

 private:
  std::shared_ptr<CompiledCall> kept_;
  std::vector<at::Tensor> held_;
};

/// True if the program has hooks for saved tensors, which free those on purpose.
bool has_hooks_for_saving();

}  // namespace torchblame::detail
