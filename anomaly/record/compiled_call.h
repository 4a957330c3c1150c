#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/ivalue.h>

#include <array>
#include <atomic>
#include <chrono>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "anomaly/base/record_memory.h"
#include "anomaly/ops/op_info.h"
#include "anomaly/stacks/context.h"
#include "anomaly/tensors/weak_view.h"

// What is kept of a compiled graph and of each call of it, so that it can be run again op by op.

namespace torchblame::detail {

struct CompiledCall;

enum class InputUse : std::uint8_t {
  Read,
  Written,
  Statistic,  ///< The graph updates it, and no other result depends on it.
};

enum class RunAs : std::uint8_t {
  Written,
  Wide,     ///< Each 16-bit value is kept in float32, as a fused kernel would.
  Outline,  ///< The tensors have no values, so the run shows only what is made from what.
};

/// The graph as the compiler was given it. The frontend knows how to run that.
class KeptGraph {
 public:
  /// These are the graph's outputs and then its written inputs. For a backward call they are the
  /// gradient of each input, and then the outputs that were differentiated.
  struct Results {
    std::vector<at::Tensor> tensors;
    std::optional<SecondRunEnd> failure;
  };

  /// How often the graph has been run again for one pattern of bad results.
  struct Tries {
    int count = 0;
    std::chrono::steady_clock::duration spent{};
    std::chrono::steady_clock::time_point not_before;
    const OpInfo* culprit = nullptr;  ///< The latest run has blamed this op, at `culprit_context`.
    Context culprit_context;
    bool is_literal = false;
  };

  virtual ~KeptGraph() = default;
  /// `inputs` has a value for each input, and then any incoming gradients.
  virtual Results run(const CompiledCall& call, std::span<const c10::IValue> inputs,
                      RunAs how) const = 0;

  std::vector<InputUse> uses;
  std::optional<SecondRunEnd> refusal;  ///< The graph must never be run again.
  bool fuses_narrow_values = false;
  bool has_own_numbers = false;  ///< Its kernels draw other random numbers than torch's ops do.
  std::atomic<bool> has_run{false};
  std::atomic<bool> may_draw{true};  ///< The first call shows whether it draws random numbers.
  std::atomic<bool> has_outline{true};
  /// There is one for each set of kinds, forward and then backward. The GIL guards them.
  std::array<Tries, 16> tries;
};

/// Keeps a storage of the program's alive, within a budget that all of them share.
class HeldStorage {
 public:
  HeldStorage() = default;
  /// The result is empty if the budget is spent.
  static HeldStorage within_budget(const c10::Storage& storage);
  HeldStorage(HeldStorage&& other) noexcept = default;
  HeldStorage& operator=(HeldStorage&& other) noexcept;
  ~HeldStorage();

 private:
  c10::Storage storage_;
  std::size_t bytes_ = 0;
};

/// True if holding this much more, while `growth` is allocated, would hardly raise the peak.
bool has_room_to_hold(std::size_t bytes, std::size_t growth);

/// A tensor that a compiled call has read.
struct KeptInput {
  KeptInput(const at::Tensor& tensor, std::size_t position);

  /// The values as the call read them. The tensor is undefined if they are gone.
  at::Tensor values() const;
  /// The second tells whether anything has written to the tensor since the first was called.
  void follow_writes(const at::Tensor& tensor);
  bool has_been_written() const;

  WeakView view;
  std::size_t position;  ///< For an incoming gradient, this is the position of its output.
  bool is_parameter;
  bool is_shared;  ///< See `may_be_shared`.
  c10::VariableVersion versions{c10::VariableVersion::DISABLED};
  std::uint32_t version = 0;
  HeldStorage held;
  at::Tensor before;  ///< This copy was made before the graph overwrote the input.
};

/// One call of a kept graph, or of its backward.
struct CompiledCall : std::enable_shared_from_this<CompiledCall> {
  const CompiledCall& of_forward() const { return forward ? *forward : *this; }
  /// The tensors of the forward call, and then any incoming gradients.
  std::vector<const KeptInput*> operands() const;
  InputUse use_of(std::size_t operand) const;

  std::shared_ptr<KeptGraph> graph;
  std::shared_ptr<const CompiledCall> forward;  ///< This is null unless the call is a backward one.
  Context context;
  RecordVector<KeptInput> inputs;  ///< Those that are only read come first.
  RecordVector<std::pair<std::size_t, c10::Scalar>> numbers;
  RecordVector<at::Generator> generators;  ///< These are copies from before the call.
  /// Each result of the op that stands for the call has this position in `KeptGraph::Results`.
  RecordVector<std::size_t> result_positions;
  std::optional<SecondRunEnd> refusal;  ///< This call cannot be run again.
  bool has_returned = false;
};

}  // namespace torchblame::detail
