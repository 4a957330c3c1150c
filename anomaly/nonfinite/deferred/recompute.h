#pragma once

#include <ATen/core/Tensor.h>

#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "anomaly/nonfinite/deferred/flow.h"

namespace torchblame::detail {

/// Gives the values that the entries of a journal have seen, in the order of time. Those that are
/// gone are computed again from those that are left, in memory of our own that is freed as soon as
/// no later entry needs it. No tensor of the program's is written.
class Recomputation {
 public:
  /// `wanted` has a flag for each entry.
  Recomputation(const Flow& flow, const std::vector<bool>& wanted);

  /// These three are called for each entry in turn. A tensor that is not to be had is undefined.
  std::vector<at::Tensor> operands_of(std::size_t index);
  std::vector<at::Tensor> results_of(std::size_t index, std::span<const at::Tensor> operands);
  void release(std::size_t index);

  bool is_needed(std::size_t index) const { return needs_operands_[index]; }
  /// True if this is no tensor of the program's.
  bool has_made(const at::Tensor& tensor) const;
  /// From now on, only the values that are left are given.
  void stop();

 private:
  void plan(std::size_t index);
  at::Tensor value_of(Spot spot);
  at::Tensor place_for(const Use& use);
  bool would_accept(Entry& entry, std::span<const at::Tensor> operands);
  bool run(std::size_t index, std::span<const at::Tensor> operands);
  bool run_compiled(std::size_t index, std::span<const at::Tensor> operands);
  void keep(const Use& use, const at::Tensor& result, std::span<const at::Tensor> operands);

  const Flow& flow_;
  std::vector<bool> needs_operands_;
  std::vector<bool> must_run_;
  std::vector<bool> has_run_;
  bool is_stopped_ = false;
  // Both are keyed by the program's storages, which the journal refers to.
  std::unordered_map<StorageId, std::size_t> last_needed_at_;
  std::unordered_map<StorageId, c10::Storage> twins_;
  // These hold integers that a fill has made, or that were computed from such.
  std::unordered_set<StorageId> from_blanks_;
};

/// A tensor of the same shape and dtype that has no values. A number keeps its value.
at::Tensor stand_in_for(const Use& use);

}  // namespace torchblame::detail
