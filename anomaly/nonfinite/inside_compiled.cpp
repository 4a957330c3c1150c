#include "anomaly/nonfinite/inside_compiled.h"

#include <ATen/ops/allclose.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/equal.h>
#include <ATen/ops/isfinite.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <utility>

#include "anomaly/base/progress.h"
#include "anomaly/base/thread_state.h"
#include "anomaly/nonfinite/branches.h"
#include "anomaly/nonfinite/deferred/rerun.h"
#include "anomaly/nonfinite/deferred/scans.h"
#include "anomaly/nonfinite/marks.h"
#include "anomaly/record/second_run.h"

namespace torchblame::detail {
namespace {

// The tensor has the same values, and shares neither a node nor a version with the program's.
at::Tensor own_tensor_for(const KeptInput& input, const at::Tensor& values, InputUse use) {
  const Nested unobserved(thread_state().unobserved_depth);
  const auto options = at::TensorOptions(input.view.type()).device(input.view.device());
  const auto memory = use == InputUse::Statistic ? std::nullopt : memory_of(values);
  if (!memory) return at::empty(input.view.sizes(), options).fill_(1);
  if (!input.view.storage().refers_to(storage_of(values)))
    replace_marks(memory->region, marks_in(input.view.region()));
  return at::empty({0}, options)
      .set_(values.storage(), values.storage_offset(), values.sizes(), values.strides());
}

void note_branch(const Origin& nan, std::span<const at::Tensor> outputs) {
  std::vector<Edge> roots;
  for (const at::Tensor& output : outputs)
    roots.push_back(torch::autograd::impl::gradient_edge(output));
  if (is_in_unselected_branch(nan, roots)) nan.is_in_unselected_branch = true;
}

// One second run, with its results in the order of the first run's.
class Attempt {
 public:
  Attempt(const CompiledCall& call, std::span<const at::Tensor> operands, RunAs how,
          std::optional<SecondRunEnd> remark = {})
      : may_draw_otherwise_(call.graph->has_own_numbers && !call.of_forward().generators.empty()) {
    KeptGraph::Results all;
    failure = with_second_run(
        call, operands, [&](auto inputs) { all = call.graph->run(call, inputs, how); }, remark);
    if (!failure) failure = all.failure;
    if (failure) return;
    for (const std::size_t position : call.result_positions)
      results_.push_back(position < (call.forward ? call.graph->uses.size() : all.tensors.size())
                             ? all.tensors[position]
                             : at::Tensor());
    for (const std::optional<Kinds>& found : scan_now(results_)) {
      const auto memory = memory_of(results_[kinds_.size()]);
      kinds_.push_back(found.value_or(0));
      Origins& held = origins_.emplace_back(memory ? marks_in(memory->region) : Origins());
      for (const NonFinite kind : kEachKind) {
        if ((kinds_.back() & kind) == 0) held[kind] = nullptr;
      }
      likeliest_.offer(held);
    }
    if (call.forward && likeliest_[kNaN])
      note_branch(*likeliest_[kNaN], std::span(all.tensors).subspan(call.graph->uses.size()));
  }

  bool is_finite() const { return !failure && std::ranges::count(kinds_, 0) == std::ssize(kinds_); }

  // The runs agree if the same values are bad in both, as far as the first is still known.
  bool agrees_with(std::span<const FirstResult> first) const {
    if (failure) return false;
    for (std::size_t i = 0; i < first.size(); ++i) {
      if (!first[i].kinds) continue;
      if ((first[i].kinds != 0) != (kinds_[i] != 0)) return false;
      if (kinds_[i] == 0 || !first[i].values.defined()) continue;
      const at::Tensor was_finite = at::isfinite(first[i].values);
      const at::Tensor is_finite = at::isfinite(results_[i]);
      // Another mask of dropout shields other values from the same NaN.
      if (may_draw_otherwise_ ? was_finite.logical_or(is_finite).all().item<bool>()
                              : !at::equal(was_finite, is_finite))
        return false;
    }
    return true;
  }

  // Other random numbers would have changed the values that are finite in both runs.
  bool has_values_of(std::span<const FirstResult> first) const {
    constexpr double kTolerance = 1e-2;
    bool has_compared = false;
    for (std::size_t i = 0; i < first.size(); ++i) {
      const at::Tensor& values = first[i].values;
      if (first[i].kinds.value_or(0) == 0 || !values.defined() || !results_[i].defined()) continue;
      const at::Tensor finite = at::isfinite(values);
      if (!finite.any().item<bool>()) continue;
      if (!at::allclose(values.masked_select(finite), results_[i].masked_select(finite), kTolerance,
                        kTolerance * kTolerance))
        return false;
      has_compared = true;
    }
    return has_compared;
  }

  bool blames_same_line_as(const Attempt& other) const {
    const OriginPtr own = likeliest_.best();
    const OriginPtr theirs = other.likeliest_.best();
    if (!own || !theirs) return own == theirs;
    return own->blamed().context.stacks_hash() == theirs->blamed().context.stacks_hash();
  }

  bool blames_float16() const {
    const OriginPtr origin = likeliest_.best();
    return origin && origin->blamed().facts.result.dtype == name_of(c10::kHalf);
  }

  std::vector<FirstResult> as_first() const {
    std::vector<FirstResult> first;
    for (const at::Tensor& result : results_) first.push_back({result, kinds_[first.size()]});
    return first;
  }

  Repetition accept(std::span<const FirstResult> first) && {
    if (may_draw_otherwise_ && !has_values_of(first)) {
      for (const Origins& held : origins_) {
        for (const NonFinite kind : kEachKind) {
          if (held[kind] && held[kind]->blamed().context.tick > began_)
            held[kind]->blamed().may_have_other_numbers = true;
        }
      }
    }
    return {std::move(results_), std::move(origins_), SecondRunEnd::Differed};
  }

  std::optional<SecondRunEnd> failure;

 private:
  bool may_draw_otherwise_;
  std::uint64_t began_ = latest_tick();
  std::vector<at::Tensor> results_;
  std::vector<Kinds> kinds_;
  std::vector<Origins> origins_;
  Origins likeliest_;
};

Repetition choose_run(const CompiledCall& call, std::span<const at::Tensor> operands,
                      std::span<const FirstResult> first, bool are_originals) {
  Attempt written(call, operands, RunAs::Written);
  if (written.failure) return {.end = written.failure};
  const bool agrees = written.agrees_with(first);
  if (agrees && written.is_finite()) return std::move(written).accept(first);
  const bool has_same_numbers =
      call.of_forward().generators.empty() || (written.is_finite() && written.has_values_of(first));
  // A fused kernel keeps 16-bit values in float32, so an op alone may overflow where it did not.
  if (call.graph->fuses_narrow_values) {
    Attempt wide(call, operands, RunAs::Wide,
                 written.is_finite() && has_same_numbers && are_originals
                     ? SecondRunEnd::BadOnlyWide
                     : SecondRunEnd::Wide);
    const bool is_rival = wide.agrees_with(first) && !wide.blames_same_line_as(written);
    const bool is_tested =
        std::ranges::any_of(first, [](const auto& each) { return !!each.kinds; });
    if (is_rival && !is_tested && !wide.agrees_with(written.as_first()))
      return {.end = SecondRunEnd::Differed};
    if (is_rival || (!agrees && wide.agrees_with(first))) return std::move(wide).accept(first);
    if (wide.failure && written.blames_float16()) return {.end = wide.failure};
  }
  if (agrees) return std::move(written).accept(first);
  if (!written.is_finite() || !are_originals) return {.end = SecondRunEnd::Differed};
  return {.end = has_same_numbers ? SecondRunEnd::Finite : SecondRunEnd::FiniteWithOtherNumbers};
}

}  // namespace

std::vector<at::Tensor> living_operands(const CompiledCall& call) {
  std::vector<at::Tensor> operands;
  for (const KeptInput* input : call.operands()) {
    const bool is_lost = call.use_of(operands.size()) != InputUse::Read && !input->before.defined();
    operands.push_back(is_lost ? at::Tensor() : input->values());
  }
  return operands;
}

std::optional<SecondRunEnd> with_second_run(
    const CompiledCall& call, std::span<const at::Tensor> operands,
    c10::function_ref<void(std::span<const c10::IValue>)> run, std::optional<SecondRunEnd> remark) {
  if (call.refusal) return call.refusal;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    if (!operands[i].defined() && call.use_of(i) != InputUse::Statistic)
      return call.use_of(i) == InputUse::Written ? SecondRunEnd::Overwrites : SecondRunEnd::Freed;
  }
  const CompiledCall& forward = call.of_forward();
  Context earliest = forward.context;
  // A call that is still being observed has only just read its batch.
  if (!call.forward && !forward.has_returned) earliest.batch = thread_state().batch;
  Context latest = call.context;
  latest.second_run = remark;
  const SecondRun second(std::move(earliest), std::move(latest), forward.generators, operands,
                         false);
  std::vector<c10::IValue> inputs(call.graph->uses.size());
  for (const auto& [position, number] : forward.numbers) inputs[position] = number;
  std::size_t index = 0;
  for (const KeptInput* input : call.operands()) {
    c10::IValue& place =
        index < forward.inputs.size() ? inputs[input->position] : inputs.emplace_back();
    place = own_tensor_for(*input, operands[index], call.use_of(index));
    ++index;
  }
  run(inputs);
  return second.refusal();
}

Repetition repeat_call(const CompiledCall& call, std::span<const at::Tensor> operands,
                       std::span<const FirstResult> first, bool are_originals) {
  const Unnoticed unnoticed;
  try {
    return choose_run(call, operands, first, are_originals);
  } catch (const c10::OutOfMemoryError&) {
    return {.end = SecondRunEnd::OutOfMemory};
  } catch (const c10::Error&) {  // The host's allocator throws this, and so does a dead device.
    return {.end = SecondRunEnd::Failed};
  }
}

}  // namespace torchblame::detail
