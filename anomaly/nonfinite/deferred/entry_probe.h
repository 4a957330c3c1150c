#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>
#include <vector>

#include "anomaly/nonfinite/deferred/entry.h"
#include "anomaly/nonfinite/provenance.h"

namespace torchblame::detail {

/// An entry as a call again, for the code that explains calls on the CPU.
class EntryCall {
 public:
  /// `values` has a tensor for each use, on any device. One that is undefined gives only its shape.
  EntryCall(Entry& entry, std::span<const at::Tensor> values);

  /// Copies to the host the values that have no more than this many bytes.
  void fetch(std::size_t max_bytes);

  const Call& call() const { return call_; }
  const Operand& operand_for(const Use& use) const;
  const Use& use_for(const Operand& operand) const;

  Entry& entry;

 private:
  std::span<const at::Tensor> values_;
  std::vector<at::Tensor> on_host_;
  Call call_;
};

/// Answers the blame rule about one use of an entry. It copies values from a GPU only when the rule
/// asks for them, and unless it `is_eager` only for a birth that is measured in full.
class EntryProbe final : public Probe {
 public:
  EntryProbe(EntryCall& call, const Use& subject, std::vector<Use*> sources, bool is_eager);

  std::span<const Input> inputs() const { return inputs_; }

  Context context() override { return call_.entry.context; }
  std::optional<std::vector<Kinds>> witness(NonFinite kind) override;
  bool may_pass_on(std::size_t input, NonFinite kind) override;
  OpFacts facts(bool thorough) override;
  TensorFacts input_facts(std::size_t input, bool thorough) override;
  OriginPtr maker_of(std::size_t input, NonFinite kind) override;
  std::shared_ptr<const WeakView> written_parameter() override;

 private:
  Probe& on_host(bool needs_values);

  EntryCall& call_;
  const Use& subject_;
  std::vector<Use*> sources_;
  std::vector<Input> inputs_;
  bool is_eager_;
  bool has_values_ = false;
  std::optional<NonFinite> witnessed_;
  std::unique_ptr<Probe> on_host_;
};

}  // namespace torchblame::detail
