#include "anomaly/nonfinite/deferred/recompute.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "anomaly/nonfinite/deferred/rerun.h"
#include "anomaly/nonfinite/inside_compiled.h"

namespace torchblame::detail {
namespace {

at::TensorOptions options_of(const WeakView& view) {
  return at::TensorOptions(view.type()).device(view.device());
}

at::Tensor constant_of(const Use& use) {
  const at::TensorBase bytes = at::detail::empty_cpu({std::ssize(use.constant)}, c10::kByte);
  std::memcpy(bytes.mutable_data_ptr(), use.constant.data(), use.constant.size());
  at::Tensor constant = use.view.over(bytes.storage());
  if (use.is_number) constant.unsafeGetTensorImpl()->set_wrapped_number(true);
  return constant;
}

// FSDP frees the memory of a storage that lives on.
at::Tensor living(const WeakView& view) {
  at::Tensor tensor = view.lock();
  return memory_of(tensor) ? tensor : at::Tensor();
}

// While training, a batch norm's other results do not depend on these.
bool is_statistic(const Entry& entry, const Use& use) {
  if (use.access != Access::Update) return false;
  if (!entry.compiled) return entry.op->family == Family::ChannelNorm;
  const auto same = std::ranges::find_if(entry.uses, [&](const Use& each) {
    return each.view.storage().id() == use.view.storage().id();
  });
  return entry.compiled->use_of(static_cast<std::size_t>(same - entry.uses.begin())) ==
         InputUse::Statistic;
}

bool are_acceptable(Entry& entry, std::span<const at::Tensor> operands) {
  Call call(*entry.op);
  for (std::size_t i = 0; i < operands.size(); ++i)
    call.add(entry.uses[i].argument, operands[i], entry.uses[i].column);
  for (std::size_t i = 0; i < entry.op->arguments.size(); ++i) {
    if (const auto number = number_at(entry.arguments, i)) call.add(i, *number);
  }
  return would_device_accept(call);
}

}  // namespace

at::Tensor stand_in_for(const Use& use) {
  return use.is_number ? constant_of(use)
                       : at::Tensor(at::detail::empty_meta(use.view.sizes(), use.view.type()));
}

Recomputation::Recomputation(const Flow& flow, const std::vector<bool>& wanted)
    : flow_(flow), needs_operands_(wanted), must_run_(flow.size()), has_run_(flow.size()) {
  for (std::size_t index = flow.size(); index-- > 0;) {
    for (Use& result : flow.entry(index).results()) {
      // A bad result that is left is computed again too, as a test of the operands.
      if (wanted[index] && result.is_floating() &&
          (result.is_bad() || !flow.is_current({index, &result})))
        must_run_[index] = true;
    }
    must_run_[index] = must_run_[index] && can_run_again(flow.entry(index));
    if (must_run_[index] || wanted[index]) plan(index);
  }
}

void Recomputation::plan(std::size_t index) {
  needs_operands_[index] = true;
  for (Use& operand : flow_.entry(index).operands()) {
    if (operand.access == Access::Overwrite || !operand.constant.empty() ||
        flow_.is_current({index, &operand}))
      continue;
    const Sources sources = flow_.sources_of({index, &operand});
    if (sources.reach_back) continue;
    last_needed_at_.try_emplace(operand.view.storage().id(), index);
    for (const Spot& write : sources.writes) must_run_[write.entry] = true;
  }
}

at::Tensor Recomputation::value_of(Spot spot) {
  const WeakView& view = spot.use->view;
  if (!spot.use->constant.empty()) return constant_of(*spot.use);
  if (!view.storage())
    return spot.use->is_plain ? at::empty(view.sizes(), options_of(view)) : at::Tensor();
  const bool is_just_made = spot.use->is_result && has_run_[spot.entry] &&
                            !is_statistic(flow_.entry(spot.entry), *spot.use);
  if (!is_just_made && flow_.is_current(spot)) return living(view);
  const auto twin = twins_.find(view.storage().id());
  if (twin == twins_.end()) return {};
  const Sources sources = spot.use->is_result ? Sources{{spot}} : flow_.sources_of(spot);
  const bool is_complete =
      !sources.reach_back && std::ranges::all_of(sources.writes, [&](const Spot& write) {
        return has_run_[write.entry] && !is_statistic(flow_.entry(write.entry), *write.use);
      });
  return is_complete && std::cmp_less_equal(view.region().end, twin->second.nbytes())
             ? view.over(twin->second)
             : at::Tensor();
}

at::Tensor Recomputation::place_for(const Use& use) {
  const WeakView& view = use.view;
  if (!view.storage()) return at::empty(view.sizes(), options_of(view));
  c10::Storage& twin = twins_[view.storage().id()];
  if (!twin || twin.nbytes() < view.storage_bytes()) {
    twin = at::empty({static_cast<std::int64_t>(view.storage_bytes())},
                     options_of(view).dtype(c10::kByte))
               .storage();
  }
  return view.over(twin);
}

std::vector<at::Tensor> Recomputation::operands_of(std::size_t index) {
  std::vector<at::Tensor> operands;
  for (Use& operand : flow_.entry(index).operands()) {
    operands.push_back(operand.access == Access::Overwrite ? at::Tensor()
                                                           : value_of({index, &operand}));
  }
  return operands;
}

// On a GPU, an op that refuses its operands ends the context. A kernel that no op has seen may have
// filled a table of indices, of which only the blank has been made again.
bool Recomputation::would_accept(Entry& entry, std::span<const at::Tensor> operands) {
  const OpInfo& op = *entry.op;
  const auto is_integer = [](const Use& use) {
    return c10::isIntegralType(use.view.type(), false);
  };
  bool reads_blank = false;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const Use& use = entry.uses[i];
    reads_blank |= use.access != Access::Overwrite && is_integer(use) && has_made(operands[i]) &&
                   from_blanks_.contains(use.view.storage().id());
  }
  for (const Use& result : entry.results()) {
    if (is_integer(result) &&
        (reads_blank || op.is(Math::Fill) || op.is(Math::Zero) || op.has(kReadsOnlyForm)))
      from_blanks_.insert(result.view.storage().id());
  }
  if (op.takes_indices() || (op.has(kAssertsFinite) && !entry.uses[0].view.device().is_cpu()))
    return are_acceptable(entry, operands);
  return !reads_blank || op.has(kPointwise | kCopies);
}

bool Recomputation::run(std::size_t index, std::span<const at::Tensor> operands) {
  Entry& entry = flow_.entry(index);
  if (entry.compiled) return run_compiled(index, operands);
  std::vector<at::Tensor> given(operands.begin(), operands.end());
  for (std::size_t i = 0; i < given.size(); ++i) {
    const Use& use = entry.uses[i];
    if (use.access == Access::Overwrite) {
      given[i] = place_for(use);
    } else if (is_statistic(entry, use)) {
      given[i] = at::empty(use.view.sizes(), options_of(use.view)).fill_(1);
    } else if (!given[i].defined() || (use.access == Access::Update && !has_made(given[i]))) {
      return false;
    }
  }
  if (!would_accept(entry, given)) return false;
  const std::vector<at::Tensor> results = run_again(entry, given);
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (entry.results()[i].access == Access::Read) keep(entry.results()[i], results[i], given);
  }
  return true;
}

bool Recomputation::run_compiled(std::size_t index, std::span<const at::Tensor> operands) {
  Entry& entry = flow_.entry(index);
  std::vector<FirstResult> first;
  for (Use& result : entry.results()) {
    const bool is_left = result.is_bad() && flow_.is_current({index, &result});
    first.push_back({is_left ? living(result.view) : at::Tensor(), result.kinds});
  }
  const auto is_recomputed = [&](const at::Tensor& each) {
    return each.defined() && has_made(each);
  };
  Repetition second =
      repeat_call(*entry.compiled, operands, first, std::ranges::none_of(operands, is_recomputed));
  entry.context.second_run = second.end;
  entry.born_inside = std::move(second.origins);
  for (std::size_t i = 0; i < second.results.size(); ++i) {
    const Use& use = entry.results()[i];
    if (second.results[i].defined() && !is_statistic(entry, use))
      keep(use, second.results[i], operands);
  }
  return !second.results.empty();
}

void Recomputation::keep(const Use& use, const at::Tensor& result,
                         std::span<const at::Tensor> operands) {
  if (!use.view.storage()) return;
  const auto is_operand = [&](const at::Tensor& each) {
    return each.defined() && each.is_alias_of(result);
  };
  if (use.access == Access::Read && use.view.has_layout_of(result) &&
      std::ranges::none_of(operands, is_operand)) {
    twins_[use.view.storage().id()] = result.storage();
  } else {
    place_for(use).copy_(result);
  }
}

std::vector<at::Tensor> Recomputation::results_of(std::size_t index,
                                                  std::span<const at::Tensor> operands) {
  try {
    has_run_[index] = must_run_[index] && !is_stopped_ && run(index, operands);
  } catch (const c10::OutOfMemoryError&) {
    stop();
  } catch (const std::exception&) {  // The op has refused what it was given, so its results stay
                                     // unknown.
    has_run_[index] = false;
  }
  std::vector<at::Tensor> results;
  for (Use& result : flow_.entry(index).results()) results.push_back(value_of({index, &result}));
  return results;
}

void Recomputation::release(std::size_t index) {
  for (const Use& use : flow_.entry(index).uses) {
    const auto last = last_needed_at_.find(use.view.storage().id());
    if (last == last_needed_at_.end() || last->second <= index)
      twins_.erase(use.view.storage().id());
  }
}

bool Recomputation::has_made(const at::Tensor& tensor) const {
  return std::ranges::any_of(twins_, [&](const auto& each) {
    return each.second.unsafeGetStorageImpl() == storage_of(tensor);
  });
}

void Recomputation::stop() {
  is_stopped_ = true;
  twins_.clear();
}

}  // namespace torchblame::detail
