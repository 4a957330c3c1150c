#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "anomaly/base/torch_compat.h"
#include "exceptions/report/facts.h"
#include "torchblame/report.h"

namespace torchblame::detail {

/// The words of node metadata that torch's Python bindings read without asking.
using NodeSlots = std::array<void*, 2>;

struct StateTensor {
  at::Tensor tensor;
  TensorRole role;
};

/// Each parameter once, although a module and an optimizer may both list it.
std::vector<at::Tensor> parameters_in(std::vector<StateTensor> state);

enum class LogLevel : std::uint8_t { Info, Warning };

/// What only the language of the program can answer or do. It is C++ or Python.
class Frontend {
 public:
  virtual ~Frontend() = default;

  /// True in a program that has no Python.
  virtual bool is_native() const = 0;

  virtual void attach(NodeSlots& /*slots*/) {}
  virtual void detach(NodeSlots& /*slots*/) {}
  /// These store what torch's own anomaly mode would, while that is switched on too. They take the
  /// GIL, as it would.
  virtual void mirror_stack(NodeSlots& /*slots*/) {}
  virtual void mirror_parent(NodeSlots& /*slots*/, const NodePtr& /*parent*/) {}

  /// The tensors of the models and optimizers seen so far.
  virtual std::vector<StateTensor> state() = 0;
  /// The tensors of all models in the program, also those not seen so far. This is slow.
  virtual std::vector<StateTensor> search_for_state() { return {}; }
  /// Only if it `may_search` can this find a model that has not been seen so far.
  virtual std::optional<Name> name_of(const void* storage, bool may_search) = 0;
  /// The tensors that a subclass or a `torch.func` transform wraps.
  virtual std::vector<at::Tensor> inner_tensors(const at::Tensor& /*tensor*/) { return {}; }
  virtual std::vector<at::Tensor> saved_tensors(const NodePtr& /*node*/) { return {}; }
  /// A summary of the batch of this thread's innermost step that has one.
  virtual std::optional<std::string> batch_summary() = 0;
  /// True if the program is known to have an optimizer.
  virtual bool has_optimizer() { return false; }
  /// Asks torch, for a device whose driver we do not have.
  virtual bool is_capturing(c10::Device /*device*/) { return false; }
  /// Runs work that may wait for other threads, without the GIL.
  virtual void run_unlocked(const std::function<void()>& work) { work(); }
  /// Does the same inside one of torch's ops, which lets an alarm through only as Python's error.
  virtual void run_inside_op(const std::function<void()>& work) { work(); }
  virtual std::optional<std::int64_t> rank() { return std::nullopt; }

  virtual void warn(const Report& report) = 0;
  virtual void announce(const Report& /*report*/) {}
  virtual bool logs(LogLevel level) { return level == LogLevel::Warning; }
  virtual void log(LogLevel /*level*/, const Report& report) { warn(report); }
};

Frontend& frontend();
void set_frontend(Frontend* replacement);

}  // namespace torchblame::detail
