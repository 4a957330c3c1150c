#include "anomaly/nonfinite/deferred/entry_probe.h"

#include <algorithm>
#include <utility>

#include "anomaly/nonfinite/call_probe.h"
#include "anomaly/nonfinite/deferred/recompute.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxBytesForHarm = std::size_t{1} << 30;
constexpr std::size_t kMaxBytesForUpkeep = std::size_t{1} << 24;

// The facts were taken from a copy.
void restore_identity(TensorFacts& facts, const Use& use) {
  facts.device = use.view.device().str();
  facts.storage = use.view.storage();
  facts.is_parameter = use.is_parameter;
  facts.viewing = use.viewing;
}

}  // namespace

EntryCall::EntryCall(Entry& entry, std::span<const at::Tensor> values)
    : entry(entry), values_(values), call_(*entry.op) {
  on_host_.reserve(entry.uses.size());
  for (const Use& use : entry.uses) {
    const at::Tensor& value = values[on_host_.size()];
    const at::Tensor& tensor =
        on_host_.emplace_back(value.defined() && value.is_cpu() ? value : stand_in_for(use));
    const Operand operand{&tensor, use.column, use.argument, use.access};
    if (on_host_.size() <= entry.operand_count) {
      call_.operands.push_back(operand);
    } else {
      call_.results.push_back(operand);
    }
  }
  const std::vector<c10::IValue> arguments = entry.boxed_arguments();
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const auto is_list = [&](const Use& use) { return use.argument == i; };
    if (arguments[i].isIntList()) call_.add(i, c10::IntArrayRef(arguments[i].toDimVector()));
    if (arguments[i].isScalar() && std::ranges::none_of(entry.operands(), is_list)) {
      const c10::Scalar number = arguments[i].toScalar();
      if (!number.isSymbolic()) call_.add(i, Number{&number, 0, 0}.value());
    }
  }
}

void EntryCall::fetch(std::size_t max_bytes) {
  for (std::size_t i = 0; i < values_.size(); ++i) {
    if (!values_[i].defined() || !on_host_[i].is_meta() || values_[i].nbytes() > max_bytes)
      continue;
    try {
      on_host_[i] = values_[i].cpu();
    } catch (const c10::Error&) {  // The host has no room for it, or the device has died.
      return;
    }
  }
}

const Operand& EntryCall::operand_for(const Use& use) const {
  const auto index = static_cast<std::size_t>(&use - entry.uses.data());
  return index < entry.operand_count ? call_.operands[index]
                                     : call_.results[index - entry.operand_count];
}

const Use& EntryCall::use_for(const Operand& operand) const {
  return entry.uses[static_cast<std::size_t>(operand.tensor - on_host_.data())];
}

EntryProbe::EntryProbe(EntryCall& call, const Use& subject, std::vector<Use*> sources,
                       bool is_eager)
    : call_(call), subject_(subject), sources_(std::move(sources)), is_eager_(is_eager) {
  for (const Use* source : sources_) inputs_.push_back({source->view.region(), source->kinds});
}

Probe& EntryProbe::on_host(bool needs_values) {
  const bool fetches = needs_values && !std::exchange(has_values_, true);
  if (fetches) call_.fetch(is_eager_ ? kMaxBytesForHarm : kMaxBytesForUpkeep);
  if (fetches || !on_host_) {
    std::vector<const Operand*> sources;
    for (const Use* source : sources_) sources.push_back(&call_.operand_for(*source));
    on_host_ = probe_call(call_.call(), call_.operand_for(subject_), std::move(sources), inputs_);
    if (witnessed_) on_host_->witness(*witnessed_);
  }
  return *on_host_;
}

std::optional<std::vector<Kinds>> EntryProbe::witness(NonFinite kind) {
  auto held = on_host(is_eager_ && call_.entry.op->has(kPointwise)).witness(kind);
  witnessed_ = kind;
  return held;
}

bool EntryProbe::may_pass_on(std::size_t input, NonFinite kind) {
  return on_host(is_eager_ && call_.entry.op->has(kPointwise)).may_pass_on(input, kind);
}

OpFacts EntryProbe::facts(bool thorough) {
  OpFacts facts = on_host(thorough).facts(thorough);
  const Selection operands = call_.call().feeding(&call_.operand_for(subject_));
  for (std::size_t i = 0; i < facts.operands.size(); ++i)
    restore_identity(facts.operands[i], call_.use_for(*operands[i]));
  restore_identity(facts.result, subject_);
  return facts;
}

TensorFacts EntryProbe::input_facts(std::size_t input, bool thorough) {
  TensorFacts facts = on_host(thorough).input_facts(input, thorough);
  restore_identity(facts, *sources_[input]);
  return facts;
}

OriginPtr EntryProbe::maker_of(std::size_t input, NonFinite kind) {
  const auto& function = sources_[input]->function;
  return function ? born_in_function(*function, kind, input_facts(input, true)) : nullptr;
}

std::shared_ptr<const WeakView> EntryProbe::written_parameter() {
  return subject_.is_parameter ? std::make_shared<WeakView>(subject_.view) : nullptr;
}

}  // namespace torchblame::detail
