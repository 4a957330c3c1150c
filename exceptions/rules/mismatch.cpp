#include "exceptions/rules/mismatch.h"

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "exceptions/rules/torch_messages.h"

namespace torchblame::detail {
namespace {

using Pair = std::optional<Mismatch>;

std::size_t position_of(const TensorFacts& operand, const OpFacts& facts) {
  return static_cast<std::size_t>(&operand - facts.operands.data());
}

// A dimension of an operand, counted from the end if negative.
struct Axis {
  const TensorFacts* tensor;
  std::int64_t dim;

  std::optional<std::int64_t> index() const {
    if (tensor == nullptr) return std::nullopt;
    const std::int64_t wrapped = dim < 0 ? dim + std::ssize(tensor->shape) : dim;
    if (wrapped < 0 || wrapped >= std::ssize(tensor->shape)) return std::nullopt;
    return wrapped;
  }
};

// `right` may stand for `groups` times its size.
Pair compare(const OpFacts& facts, Axis left, Axis right, std::int64_t groups = 1) {
  const auto i = left.index();
  const auto j = right.index();
  if (!i || !j) return std::nullopt;
  const std::int64_t has = left.tensor->shape[static_cast<std::size_t>(*i)];
  const std::int64_t needs = right.tensor->shape[static_cast<std::size_t>(*j)] * groups;
  if (has == needs) return std::nullopt;
  return Mismatch{Mismatch::In::Size,
                  position_of(*left.tensor, facts),
                  position_of(*right.tensor, facts),
                  *i,
                  needs,
                  *j};
}

Pair layer_mismatch(Family op, const OpFacts& facts) {
  const TensorFacts* input = facts.operand("input");
  const TensorFacts* weight = facts.operand("weight");
  if (input == nullptr || weight == nullptr) return std::nullopt;
  const std::int64_t rank = std::ssize(weight->shape);
  if (op == Family::Linear) return compare(facts, {input, -1}, {weight, -1});
  if (op == Family::Convolution) {
    const Axis channels{input, 1 - rank};
    if (facts.value("transposed").value_or(0) != 0) return compare(facts, channels, {weight, 0});
    return compare(facts, channels, {weight, 1}, std::llround(facts.value("groups").value_or(1)));
  }
  if (op == Family::ChannelNorm) return compare(facts, {input, 1}, {weight, 0});
  if (op == Family::LayerNorm) {
    for (std::int64_t dim = -1; dim >= -rank; --dim) {
      if (auto found = compare(facts, {input, dim}, {weight, dim})) return found;
    }
  }
  return std::nullopt;
}

Pair pair_mismatch(Family op, const OpFacts& facts, const TensorFacts& a, const TensorFacts& b) {
  const std::int64_t rank = std::min(std::ssize(a.shape), std::ssize(b.shape));
  const auto size = [](const TensorFacts& tensor, std::int64_t dim) {
    return tensor.shape[static_cast<std::size_t>(dim + std::ssize(tensor.shape))];
  };
  const std::int64_t joined = std::llround(facts.value("dim").value_or(0));
  for (std::int64_t dim = -1; dim >= -rank; --dim) {
    const bool free = op == Family::Concatenate
                          ? dim == joined || dim + rank == joined
                          : op != Family::Stack && (size(a, dim) == 1 || size(b, dim) == 1);
    if (free) continue;
    if (auto found = compare(facts, {&a, dim}, {&b, dim})) return found;
  }
  return std::nullopt;
}

template <class Differs>
Pair first_pair(const OpFacts& facts, Differs differs) {
  for (auto a = facts.operands.begin(); a != facts.operands.end(); ++a) {
    for (auto b = a + 1; b != facts.operands.end(); ++b) {
      if (a->shape.empty() || b->shape.empty()) continue;  // Numbers go with anything.
      if (Pair found = differs(*a, *b)) return found;
    }
  }
  return std::nullopt;
}

Pair shape_mismatch(Family op, const OpFacts& facts, std::string_view error) {
  const auto& operands = facts.operands;
  if (operands.size() < 2) return std::nullopt;
  if (op == Family::MatrixProduct) {
    const TensorFacts& right = operands.back();
    return compare(facts, {&operands[operands.size() - 2], -1},
                   {&right, right.shape.size() > 1 ? -2 : -1});
  }
  if (op == Family::ClassLoss) return compare(facts, {operands.data(), 0}, {&operands[1], 0});
  if (op == Family::Concatenate || op == Family::Stack || is_about_broadcasting(error)) {
    return first_pair(facts,
                      [&](const auto& a, const auto& b) { return pair_mismatch(op, facts, a, b); });
  }
  return layer_mismatch(op, facts);
}

}  // namespace

std::optional<Mismatch> find_mismatch(Family op, const OpFacts& facts, std::string_view error) {
  if (auto found = shape_mismatch(op, facts, error)) return found;
  // Many ops accept mixed devices or dtypes, so a difference counts only if torch objected to it.
  return first_pair(facts, [&](const TensorFacts& a, const TensorFacts& b) -> Pair {
    if (a.device != b.device && is_about_devices(error)) {
      return Mismatch{Mismatch::In::Device, position_of(a, facts), position_of(b, facts)};
    }
    if (a.dtype != b.dtype && (a.largest > 0 || b.largest > 0) && is_about_dtypes(error) &&
        op != Family::Embedding && op != Family::ClassLoss) {
      return Mismatch{Mismatch::In::Dtype, position_of(a, facts), position_of(b, facts)};
    }
    return std::nullopt;
  });
}

}  // namespace torchblame::detail
