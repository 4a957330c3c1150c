#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <span>
#include <unordered_set>
#include <vector>

#include "anomaly/base/torch_compat.h"
#include "anomaly/stacks/context.h"

namespace torchblame::detail {

/// While this lives, the thread runs the ops of a compiled graph again. It has none of the
/// program's modes or hooks, and its ops count as having run when the graph did.
class SecondRun {
 public:
  /// `backward` is when the graph's backward ran, or `forward` again.
  SecondRun(Context forward, Context backward, std::span<const at::Generator> generators,
            std::span<const at::Tensor> operands, bool is_surveyed);
  ~SecondRun();
  SecondRun(const SecondRun&) = delete;
  SecondRun& operator=(const SecondRun&) = delete;

  /// Gives the context of an op the step, the batch and the progress of the first run.
  void backdate(Context& context) const;
  /// torch still calls the program's node the running one, until the run's own backward begins.
  bool is_outer_node(const NodePtr& node) const;
  bool must_not_write(const at::Tensor& tensor) const;
  /// The generator is our own copy of the device's, as that was before the first run.
  const at::Generator& generator_for(c10::Device device);

  /// Stops the run with an exception, before an op that would do harm.
  [[noreturn]] void refuse(SecondRunEnd reason);
  std::optional<SecondRunEnd> refusal() const { return refusal_; }

 private:
  struct Isolation;

  Context forward_;
  Context backward_;
  std::vector<at::Generator> generators_;
  std::unordered_set<const void*> storages_;
  std::optional<SecondRunEnd> refusal_;
  std::unique_ptr<Isolation> isolation_;
};

}  // namespace torchblame::detail
