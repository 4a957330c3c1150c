#include "anomaly/ops/indices.h"

#include <cmath>

#include "anomaly/tensors/tensors.h"

namespace torchblame::detail {
namespace {

bool holds_indices(const at::Tensor* tensor) {
  return tensor != nullptr &&
         (tensor->scalar_type() == c10::kLong || tensor->scalar_type() == c10::kInt);
}

IndexLimit along(std::int64_t dim, const at::Tensor& indexed, bool wraps) {
  const std::int64_t size = indexed.size(dim);
  return {"index", IndexLimit::Of::Dimension, wraps ? -size : 0, size, dim, indexed.sizes().vec()};
}

std::optional<IndexLimit> limit_of(const Call& call, const at::Tensor& indexed) {
  using Of = IndexLimit::Of;
  const Indexing indexing = call.op.indexing;
  if (indexing == Indexing::Rows)
    return IndexLimit{"indices", Of::EmbeddingRows, 0, indexed.size(0)};
  if (indexing == Indexing::Flat)
    return IndexLimit{"index", Of::Elements, -indexed.numel(), indexed.numel()};
  if (indexing == Indexing::Classes)
    return IndexLimit{"target", Of::Classes, 0, indexed.size(indexed.dim() > 1 ? 1 : 0)};
  std::int64_t dim = std::llround(call.number("dim").value_or(0));
  if (dim < 0) dim += indexed.dim();
  if (dim < 0 || dim >= indexed.dim()) return std::nullopt;
  return along(dim, indexed, indexing == Indexing::SlicesFromEitherEnd);
}

std::vector<IndexRule> advanced_indexing_rules(const Call& call, const at::Tensor& self) {
  std::vector<IndexRule> rules;
  std::int64_t extra = 0;  // A mask of several dimensions takes one place in the list.
  for (const Operand& operand : call.operands) {
    if (call.name_of(operand) != "indices") continue;
    const std::int64_t dim = operand.column + extra;
    if (!holds_indices(operand.tensor)) {
      extra += operand.tensor->dim() - 1;
    } else if (dim < self.dim()) {
      rules.push_back({operand.tensor, along(dim, self, true)});
    }
  }
  return rules;
}

}  // namespace

std::vector<IndexRule> index_rules(const Call& call) {
  const Indexing indexing = call.op.indexing;
  const at::Tensor* self = call.operands.empty() ? nullptr : call.operands[0].tensor;
  if (indexing == Indexing::None || self == nullptr || self->dim() == 0) return {};
  if (indexing == Indexing::Advanced) return advanced_indexing_rules(call, *self);
  const auto limit = limit_of(call, *self);
  if (!limit || !holds_indices(call.tensor(limit->argument))) return {};
  IndexRule rule{call.tensor(limit->argument), *limit};
  if (indexing == Indexing::Classes)
    rule.ignored = std::llround(call.number("ignore_index").value_or(-100));
  return {rule};
}

std::optional<IndexAt> find_bad_index(const IndexRule& rule) {
  const auto memory = memory_of(*rule.indices);
  if (!memory || !memory->on_cpu()) return std::nullopt;
  std::optional<IndexAt> found;
  std::int64_t position = 0;
  each_element(memory->layout, [&](std::int64_t offset) {
    const auto* data = static_cast<const void*>(memory->layout.data);
    const std::int64_t value = memory->type == c10::kLong
                                   ? static_cast<const std::int64_t*>(data)[offset]
                                   : static_cast<const std::int32_t*>(data)[offset];
    if ((value < rule.limit.low || value >= rule.limit.size) && value != rule.ignored)
      found = {position, value};
    ++position;
    return !found;
  });
  return found;
}

std::optional<BadIndex> describe_bad_index(const Call& call) {
  for (const IndexRule& rule : index_rules(call)) {
    if (const auto bad = find_bad_index(rule)) {
      const auto operand =
          std::ranges::find(call.operands, rule.indices, &Operand::tensor) - call.operands.begin();
      return BadIndex{rule.limit, unravel(bad->flat_position, rule.indices->sizes()), bad->value,
                      static_cast<std::size_t>(operand)};
    }
  }
  return std::nullopt;
}

}  // namespace torchblame::detail
