#include "anomaly/death/crashed_operands.h"

#include <memory>
#include <utility>

#include "anomaly/base/shared_state.h"
#include "anomaly/graph/graph.h"
#include "anomaly/graph/trail.h"
#include "anomaly/record/storage_lines.h"
#include "anomaly/stacks/sketch.h"
#include "anomaly/tensors/form.h"

namespace torchblame::detail {
namespace {

struct Examined {
  const Operand* operand;
  SeenTensor seen;  // For a sparse tensor this is that of its indices.
  Flaw flaw = Flaw::None;
  std::int64_t found = 0;
  std::int64_t limit = 0;
};

struct ExaminedOperands : std::vector<Examined> {};

void examine_indices(const SparseIndices& part, Examined& examined) {
  const auto memory = memory_of(part.indices);
  if (examined.flaw != Flaw::None || !memory || !memory->on_cpu() || part.limits.empty()) return;
  const std::int64_t per_limit = part.indices.numel() / std::ssize(part.limits);
  std::int64_t visited = 0;
  examined.seen = seen_now(part.indices);
  each_element(memory->layout, [&](std::int64_t offset) {
    const auto index = static_cast<std::int64_t>(element_at(*memory, offset));
    const std::int64_t limit = part.limits[static_cast<std::size_t>(visited++ / per_limit)];
    if (index >= 0 && index < limit) return true;
    examined = {examined.operand, examined.seen, Flaw::BadIndex, index, limit};
    return false;
  });
}

Examined examine(const Operand& operand, const RecordedSignal& signal) {
  const at::Tensor& tensor = *operand.tensor;
  Examined examined{&operand, seen_now(tensor)};
  for (const SparseIndices& part : sparse_indices_of(tensor)) examine_indices(part, examined);
  const c10::StorageImpl* storage = plain_storage_of(tensor);
  if (storage == nullptr || tensor.numel() == 0) return examined;
  const auto bytes = static_cast<std::int64_t>(storage->nbytes());
  const std::int64_t needed =
      (tensor.storage_offset() + extent_of(tensor.sizes(), tensor.strides())) *
      static_cast<std::int64_t>(tensor.itemsize());
  if (bytes < needed) return {&operand, examined.seen, Flaw::ShortStorage, bytes, needed};
  if (signal.has_address &&
      signal.address - reinterpret_cast<std::uintptr_t>(data_of(*storage)) < storage->nbytes())
    examined.flaw = Flaw::HoldsAddress;
  return examined;
}

}  // namespace

void record_operands(const Call& call, RecordedSignal& signal) {
  auto& all = immortal<ExaminedOperands>();
  for (const Operand& operand : call.operands) {
    if (operand.tensor->unsafeGetTensorImpl()->is_wrapped_number()) continue;
    Examined examined = examine(operand, signal);
    // The operands of a compiled graph are all of its weights.
    if (examined.flaw != Flaw::None || !call.op.is_pseudo) all.push_back(std::move(examined));
  }
  std::ranges::stable_partition(all, [](const Examined& each) { return each.flaw != Flaw::None; });
  all.resize(std::min(all.size(), signal.operands.capacity()));
  for (const Examined& each : all) {
    const TensorFacts facts = facts_of(*each.operand->tensor, "", 0);
    RecordedOperand operand{.flaw = each.flaw, .found = each.found, .limit = each.limit};
    operand.argument.set(call.name_of(*each.operand));
    operand.dtype.set(facts.dtype);
    operand.device.set(facts.device);
    for (const std::int64_t size : facts.shape) operand.shape.push_back(size);
    signal.operands.push_back(operand);
  }
  if (all.empty() || all[0].flaw == Flaw::None || all[0].seen.storage == nullptr) return;
  record_stack(
      possible_cause_of(*static_cast<const c10::StorageImpl*>(all[0].seen.storage), all[0].flaw),
      signal.flawed_at);
}

void record_makers(RecordedSignal& signal) {
  const std::span operands = signal.operands.items();
  if (operands.empty()) return;
  Graph graph;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const Value* maker = root_of(graph.read_of(immortal<ExaminedOperands>()[i].seen));
    if (maker != nullptr && maker->act != Act::Fills) record_stack(maker->trace, operands[i].maker);
  }
}

}  // namespace torchblame::detail
