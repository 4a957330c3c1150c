#include "anomaly/ops/indices.h"

#include <fmt/format.h>

#include <cmath>
#include <cstring>

#include "anomaly/tensors/tensors.h"
#include "exceptions/text.h"

namespace torchblame::detail {
namespace {

bool holds_indices(const at::Tensor* tensor) {
  return tensor != nullptr &&
         (tensor->scalar_type() == c10::kLong || tensor->scalar_type() == c10::kInt);
}

std::string dimension_text(std::int64_t dim, const at::Tensor& indexed) {
  return fmt::format("dimension {} of {} has size {}", dim, list_text(indexed.sizes()),
                     indexed.size(dim));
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
      rules.push_back({operand.tensor, "index", -self.size(dim), self.size(dim), std::nullopt,
                       dimension_text(dim, self)});
    }
  }
  return rules;
}

}  // namespace

std::vector<IndexRule> index_rules(const Call& call) {
  const Indexing indexing = call.op.indexing;
  const at::Tensor* self = call.tensor(indexing == Indexing::Rows ? "weight" : "self");
  if (indexing == Indexing::None || self == nullptr || self->dim() == 0) return {};
  if (indexing == Indexing::Advanced) return advanced_indexing_rules(call, *self);
  const char* name =
      indexing == Indexing::Classes ? "target" : (indexing == Indexing::Rows ? "indices" : "index");
  IndexRule rule{call.tensor(name), name, 0, self->size(0), std::nullopt, {}};
  if (!holds_indices(rule.indices)) return {};
  if (indexing == Indexing::Rows) {
    rule.bound = "the embedding has " + counted(rule.size, "row");
  } else if (indexing == Indexing::Classes) {
    rule.size = self->size(self->dim() > 1 ? 1 : 0);
    rule.ignored = std::llround(call.number("ignore_index").value_or(-100));
    rule.bound = fmt::format("the input has {} classes", rule.size);
  } else if (indexing == Indexing::Flat) {
    rule.size = self->numel();
    rule.bound = "the input has " + counted(rule.size, "element");
  } else {
    std::int64_t dim = std::llround(call.number("dim").value_or(0));
    if (dim < 0) dim += self->dim();
    if (dim < 0 || dim >= self->dim()) return {};
    rule.size = self->size(dim);
    rule.bound = dimension_text(dim, *self);
  }
  if (indexing == Indexing::Flat || indexing == Indexing::SlicesFromEitherEnd)
    rule.low = -rule.size;
  return {rule};
}

std::string bad_index_text(const IndexRule& rule, std::span<const std::int64_t> shape,
                           std::int64_t flat_position, std::int64_t value) {
  return fmt::format("{}{} is {}, but {} (valid: {} .. {})", rule.name,
                     shape.empty() ? "" : list_text(unravel(flat_position, shape)), value,
                     rule.bound, rule.low, rule.size - 1);
}

std::optional<BadIndex> find_bad_index(const IndexRule& rule) {
  const auto memory = memory_of(*rule.indices);
  if (!memory || !memory->on_cpu()) return std::nullopt;
  std::optional<BadIndex> found;
  std::int64_t position = 0;
  each_element(memory->layout, [&](std::int64_t offset) {
    const auto* data = static_cast<const void*>(memory->layout.data);
    const std::int64_t value = memory->type == c10::kLong
                                   ? static_cast<const std::int64_t*>(data)[offset]
                                   : static_cast<const std::int32_t*>(data)[offset];
    if ((value < rule.low || value >= rule.size) && value != rule.ignored)
      found = {position, value};
    ++position;
    return !found;
  });
  return found;
}

std::optional<std::string> describe_bad_index(const Call& call) {
  for (const IndexRule& rule : index_rules(call)) {
    if (const auto bad = find_bad_index(rule)) {
      return bad_index_text(rule, rule.indices->sizes(), bad->flat_position, bad->value);
    }
  }
  return std::nullopt;
}

}  // namespace torchblame::detail
