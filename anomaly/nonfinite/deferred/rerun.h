#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>

#include <optional>
#include <span>
#include <vector>

#include "anomaly/nonfinite/deferred/entry.h"

// Runs one op again.

namespace c10 {
class OperatorHandle;
}

namespace torchblame::detail {

/// While this lives, ops on this thread run on plain tensors: without autograd, autocast or modes,
/// unseen by us and by profilers, and without warnings.
class Unnoticed {
 public:
  Unnoticed();
  ~Unnoticed();
  Unnoticed(const Unnoticed&) = delete;
  Unnoticed& operator=(const Unnoticed&) = delete;

 private:
  struct Guards;
  std::unique_ptr<Guards> guards_;
};

at::Generator copy_of(at::Generator generator);

/// False for a call of a random op that draws nothing, as dropout does in evaluation.
bool draws(const Call& call);
bool can_draw_from_generator(const OpInfo& op, const c10::OperatorHandle& plain);

/// Calls an op so that it draws from `generator`, and throws if it cannot. The program's own
/// generator is never set back, as another thread may be drawing from it.
void call_drawing_from(const at::Generator& generator, const OpInfo& op,
                       const c10::OperatorHandle& plain, torch::jit::Stack& stack);

/// False if a device's kernel would assert against these operands, which ends its context.
bool would_device_accept(const Call& call);

/// A copy of the generator that a call is about to draw from, if it draws at all.
std::optional<at::Generator> copy_generator(const Call& call);

/// False for an op that may do more than compute its results, such as a custom op or a collective.
bool can_run_again(const Entry& entry);

/// Runs an entry's op on a tensor for each of its operands, and returns one for each of its
/// results. It draws the same random numbers from a generator of its own, and throws if it cannot.
std::vector<at::Tensor> run_again(Entry& entry, std::span<const at::Tensor> operands);

}  // namespace torchblame::detail
