#include "anomaly/nonfinite/call_probe.h"

#include <ATen/SequenceNumber.h>
#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <numeric>
#include <utility>

#include "anomaly/base/blocks.h"
#include "anomaly/base/per_thread.h"
#include "anomaly/base/progress.h"
#include "anomaly/base/thread_state.h"
#include "anomaly/nonfinite/collectives.h"
#include "anomaly/ops/accelerator.h"
#include "anomaly/record/node_trace.h"
#include "anomaly/tensors/weak_view.h"

namespace torchblame::detail {
namespace {

constexpr std::int64_t kSmallTensor = 256;
// A target that is written in part is measured only up to this size.
constexpr std::int64_t kLargestTableCensus = 1 << 20;
constexpr std::size_t kMaxOperandFacts = 8;
constexpr int kMaxWitnessTries = 256;
constexpr std::size_t kMaxSightings = 8;
constexpr std::int64_t kMaxSelectionRatio = 8;

using Coordinates = c10::SmallVector<std::int64_t, 8>;

struct Sightings {
  std::deque<Sighting> newest_first;
};

Coordinates coordinates_at(const Layout& layout, std::int64_t offset) {
  std::vector<std::size_t> order(layout.sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater<>(), [&](std::size_t dim) { return layout.strides[dim]; });
  Coordinates coordinates(order.size(), 0);
  for (const std::size_t dim : order) {
    if (layout.sizes[dim] == 1 || layout.strides[dim] == 0) continue;
    coordinates[dim] = std::min(offset / layout.strides[dim], layout.sizes[dim] - 1);
    offset -= coordinates[dim] * layout.strides[dim];
  }
  return coordinates;
}

// The element of `operand` that broadcasting pairs with the result's element at `position`.
std::optional<double> value_at(const Operand& operand, const Layout& result,
                               const Coordinates& position) {
  const auto memory = memory_of(*operand.tensor);
  if (operand.access != Access::Read || !memory || !memory->on_cpu() ||
      memory->impl != operand.tensor->unsafeGetTensorImpl() ||
      memory->layout.sizes.size() > position.size()) {
    return std::nullopt;
  }
  const Layout& layout = memory->layout;
  const std::size_t skipped = position.size() - layout.sizes.size();
  std::int64_t offset = 0;
  for (std::size_t dim = 0; dim < layout.sizes.size(); ++dim) {
    if (layout.sizes[dim] == 1) continue;
    if (layout.sizes[dim] != result.sizes[skipped + dim]) return std::nullopt;
    offset += position[skipped + dim] * layout.strides[dim];
  }
  return element_at(*memory, offset);
}

class CallProbe final : public Probe {
 public:
  CallProbe(const Call& call, const Operand& result)
      : call_(call), result_(result), memory_(memory_of(*result.tensor).value_or(Memory{})) {}

  // The floating-point operands that the result depends on.
  std::span<const Input> read_inputs(const std::optional<Region>& part) {
    is_partial_ = part.has_value();
    for (const Operand* operand : call_.feeding(&result_)) {
      const auto memory = memory_of(*operand->tensor);
      if (!memory || !memory->is_floating() || call_.op.reads_padding(operand->argument)) continue;
      if (memory->impl->is_wrapped_number() && !mark_if_from_item(*memory)) continue;
      const bool is_target = part && operand->access != Access::Read;
      if (is_target && call_.op.only_copies() && call_.number("accumulate") != 1.0) continue;
      Input input{is_target ? *part : memory->region, std::nullopt};
      if (operand->access == Access::Read && memory->on_cpu() &&
          !is_sampled(call_.op, memory->impl->numel(), memory_.impl->numel())) {
        input.kinds = scan_memory(*memory).kinds;
      }
      sources_.push_back(operand);
      inputs_.push_back(input);
    }
    return inputs_;
  }

  void take_inputs(std::vector<const Operand*> sources, std::vector<Input> inputs) {
    sources_ = std::move(sources);
    inputs_ = std::move(inputs);
  }

  Context context() override {
    if (!context_) context_ = current_context();
    return *context_;
  }

  std::optional<std::vector<Kinds>> witness(NonFinite kind) override {
    position_.reset();
    if (!positions_correspond()) return std::nullopt;
    std::vector<Kinds> held(inputs_.size());
    int tries = 0;
    find_each(memory_.layout, kind, [&](std::int64_t offset) {
      const Coordinates position = coordinates_at(memory_.layout, offset);
      for (std::size_t i = 0; i < inputs_.size(); ++i) held[i] = kinds_at(i, position);
      if (std::ranges::none_of(held, [&](Kinds kinds) { return (kinds & kind) != 0; })) {
        position_ = position;
      }
      return !position_ && ++tries < kMaxWitnessTries;
    });
    return position_ ? std::optional(held) : std::nullopt;
  }

  bool may_pass_on(std::size_t input, NonFinite kind) override {
    if (!positions_correspond()) return true;
    bool passes = false;
    int tries = 0;
    find_each(memory_.layout, kind, [&](std::int64_t offset) {
      const Coordinates position = coordinates_at(memory_.layout, offset);
      passes = ++tries == kMaxWitnessTries ||
               ((kinds_at(input, position) & kind) != 0 && !is_left_out(input, position));
      return !passes;
    });
    return passes;
  }

  OpFacts facts(bool thorough) override {
    const std::int64_t in_full = is_partial_ ? kLargestTableCensus : kAnySize;
    OpFacts facts = facts_of(call_, &result_, thorough ? in_full : kSmallTensor);
    const Selection operands = call_.feeding(&result_);
    for (std::size_t i = 0; position_ && i < facts.operands.size(); ++i) {
      facts.operands[i].witness = value_at(*operands[i], memory_.layout, *position_);
    }
    return facts;
  }

  TensorFacts input_facts(std::size_t input, bool thorough) override {
    const Operand& operand = *sources_[input];
    // Of an input that was not read, the result is the part that matters.
    const bool was_read = inputs_.empty() || inputs_[input].kinds.has_value();
    const std::int64_t cheap = ++inputs_described_ > kMaxOperandFacts ? 0 : kSmallTensor;
    return facts_of(*(was_read ? operand : result_).tensor, std::string(call_.name_of(operand)),
                    thorough ? kAnySize : cheap);
  }

  OriginPtr maker_of(std::size_t input, NonFinite kind) override {
    const at::Tensor& tensor = *sources_[input]->tensor;
    if (!tensor.is_cpu() && !accelerator().can_scan(tensor.device())) {
      auto origin = make_origin(kind, HowBorn::Untraced, &call_.op, context());
      origin->facts.result = input_facts(input, false);
      return origin;
    }
    auto function = custom_function_of(tensor);
    return function ? born_in_function(std::move(*function), kind, input_facts(input, true))
                    : nullptr;
  }

  std::shared_ptr<const WeakView> written_parameter() override {
    const at::TensorBase& base = base_of(*result_.tensor);
    const auto memory = is_parameter(base) ? memory_of(at::Tensor(base)) : std::nullopt;
    return memory ? std::make_shared<WeakView>(*memory) : nullptr;
  }

 private:
  bool positions_correspond() const {
    return call_.op.has(kPointwise) && !is_partial_ &&
           memory_.impl == result_.tensor->unsafeGetTensorImpl();
  }

  bool is_left_out(std::size_t input, const Coordinates& position) const {
    if (call_.op.family != Family::Where) return false;
    const auto condition = value_at(call_.operands[0], memory_.layout, position);
    return condition && (*condition != 0) != (call_.name_of(*sources_[input]) == "self");
  }

  static bool mark_if_from_item(const Memory& number) {
    const OriginPtr origin = std::isnan(element_at(number, 0)) ? origin_of_nan_number() : nullptr;
    if (origin) add_mark(number.region, kNaN, origin);
    return origin != nullptr;
  }

  Kinds kinds_at(std::size_t input, const Coordinates& position) const {
    if (inputs_[input].kinds == 0) return 0;
    if (const auto value = value_at(*sources_[input], memory_.layout, position)) {
      return kinds_of(*value);
    }
    return inputs_[input].kinds ? *inputs_[input].kinds : marks_in(inputs_[input].region).kinds();
  }

  const Call& call_;
  const Operand& result_;
  Memory memory_;  // Its `impl` is null if the result has no values.
  std::vector<const Operand*> sources_;
  std::vector<Input> inputs_;
  std::optional<Context> context_;
  std::optional<Coordinates> position_;
  bool is_partial_ = false;
  std::size_t inputs_described_ = 0;
};

}  // namespace

Event event_of(const Call& call, const Operand& result) {
  Event event{.op = &call.op, .excused = is_ignoring()};
  event.output.in_place = result.access != Access::Read;
  const double largest = largest_of(result.tensor->scalar_type());
  for (const Number& number : call.numbers) {
    // A norm's order and a clamp's bounds may be infinite, and do not become values.
    const std::string& name = call.op.arguments[number.argument].name;
    if (name != "ord" && name != "p" && name != "min" && name != "max") {
      event.literals |= kinds_of(number.value());
    }
    event.narrows |= std::abs(number.value()) > largest;
  }
  for (const Operand* operand : call.feeding(&result)) {
    const c10::ScalarType type = operand->tensor->scalar_type();
    event.narrows |=
        call.op.family == Family::Copy && (largest_of(type) == 0 || largest_of(type) > largest);
    if (!operand->tensor->unsafeGetTensorImpl()->is_wrapped_number()) continue;
    if (const auto memory = memory_of(*operand->tensor)) {
      event.literals |= kinds_of(element_at(*memory, 0));
    }
  }
  event.narrows |= call.number("accumulate") == 1.0;
  return event;
}

OpFacts facts_of(const Call& call, const Operand* result, std::int64_t census_limit) {
  OpFacts facts;
  for (const Operand* each : call.feeding(result)) {
    const Operand& operand = *each;
    if (facts.operands.size() == kMaxOperandFacts && result != nullptr) break;
    std::string name(call.name_of(operand));
    if (operand.column != kNoColumn && !call.op.has(kColumns)) {
      name += fmt::format("[{}]", operand.column);
    }
    const bool overwritten = operand.access != Access::Read && result != nullptr;
    facts.operands.push_back(
        facts_of(*operand.tensor, std::move(name), overwritten ? 0 : census_limit));
    facts.operands.back().overwritten = overwritten;
  }
  for (const Number& number : call.numbers) {
    facts.numbers.push_back({call.op.arguments[number.argument].name, number.value()});
  }
  if (result != nullptr) facts.result = facts_of(*result->tensor, "result", census_limit);
  return facts;
}

bool may_make_loss(const Call& call) {
  return thread_state().second_run == nullptr && !call.results.empty() &&
         is_scalar(*call.results[0].tensor) && c10::GradMode::is_enabled() &&
         std::ranges::any_of(call.operands,
                             [](const auto& each) { return each.tensor->requires_grad(); });
}

bool is_sampled(const OpInfo& op, std::int64_t operand_size, std::int64_t result_size) {
  return op.only_copies() && operand_size / kMaxSelectionRatio > result_size;
}

std::optional<Context> custom_function_of(const at::Tensor& tensor) {
  const NodeTrace* metadata = custom_function_behind(tensor);
  if (metadata == nullptr) return std::nullopt;
  return Context{.live = metadata->lineage.trace,
                 .step = metadata->step,
                 .backward_calls = run_progress().backward_calls,
                 .optimizer_steps = run_progress().optimizer_steps};
}

OriginPtr origin_of_nan_number() {
  for (const Sighting& sighting : per_thread<Sightings>().newest_first) {
    if (sighting.trace && std::isnan(sighting.value) && is_of_this_run(*sighting.origin) &&
        sighting.origin->blamed().reported_in == kNeverReported)
      return sighting.origin;
  }
  return nullptr;
}

std::unique_ptr<Probe> probe_call(const Call& call, const Operand& result,
                                  std::vector<const Operand*> sources, std::vector<Input> inputs) {
  auto probe = std::make_unique<CallProbe>(call, result);
  probe->take_inputs(std::move(sources), std::move(inputs));
  return probe;
}

OriginPtr born_in_function(Context context, NonFinite kind, TensorFacts facts) {
  static const OpInfo& function = pseudo_op("a custom Function");
  auto origin = make_origin(kind, HowBorn::Computed, &function, std::move(context));
  origin->facts.result = std::move(facts);
  return origin;
}

void attribute_result(const Call& call, const Operand& result, Kinds kinds,
                      const std::optional<Region>& part, const Origins* presumed) {
  const auto memory = memory_of(*result.tensor);
  if (!memory) return;
  // A backend's own thread, which has no stack, is in the middle of a collective.
  if (has_peers() && !torch::autograd::get_current_node() && !Trace::capture()) return;
  // The ops inside a custom op have been observed, and their lines are closer.
  if (call.op.custom && (kinds & ~marks_in(memory->region).kinds()) == 0) return;
  CallProbe probe(call, result);
  Event event = event_of(call, result);
  event.inputs = probe.read_inputs(part);
  event.output.region = part.value_or(memory->region);
  event.output.kinds = kinds;
  event.presumed = presumed;
  Sighting sighting{attribute(event, probe).best(),
                    memory->impl->numel() == 1 && may_make_loss(call),
                    element_at(*memory, 0),
                    at::sequence_number::peek() - 1,
                    {}};
  if (call.op.family == Family::Factorization) sighting.trace = Trace::capture();
  note_sighting(std::move(sighting));
}

Origins origins_of(const at::Tensor& tensor, Kinds kinds, const OpInfo& reader) {
  const auto memory = memory_of(tensor);
  if (!memory) return {};
  Call call(reader);
  call.add(0, tensor);
  CallProbe probe(call, call.operands[0]);
  probe.take_inputs({call.operands.data()}, {});
  return origins_on_arrival(memory->region, kinds, reader, probe);
}

void note_item(const at::Tensor& tensor, double value) {
  const auto memory = memory_of(tensor);
  if (OriginPtr origin = memory ? marks_in(memory->region).best(kinds_of(value)) : nullptr) {
    note_sighting({.origin = std::move(origin), .value = value, .trace = Trace::capture()});
  }
}

void note_sighting(Sighting sighting) {
  auto& sightings = per_thread<Sightings>().newest_first;
  sightings.push_front(std::move(sighting));
  if (sightings.size() > kMaxSightings) sightings.pop_back();
}

std::vector<Sighting> recent_sightings() {
  const auto& sightings = per_thread<Sightings>().newest_first;
  return {sightings.begin(), sightings.end()};
}

}  // namespace torchblame::detail
