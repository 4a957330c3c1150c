#include "exceptions/mismatch.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include "exceptions/text.h"

namespace torchblame::detail {
namespace {

using Mismatch = std::optional<std::string>;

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
Mismatch compare(Axis left, Axis right, std::int64_t groups = 1) {
  const auto i = left.index();
  const auto j = right.index();
  if (!i || !j) return std::nullopt;
  const std::int64_t has = left.tensor->shape[static_cast<std::size_t>(*i)];
  const std::int64_t needs = right.tensor->shape[static_cast<std::size_t>(*j)] * groups;
  if (has == needs) return std::nullopt;
  return fmt::format("{} {} has {} in dimension {}, but {} {} needs {}", left.tensor->name,
                     list_text(left.tensor->shape), has, *i, right.tensor->name,
                     list_text(right.tensor->shape), needs);
}

Mismatch layer_mismatch(Family op, const OpFacts& facts) {
  const TensorFacts* input = facts.operand("input");
  const TensorFacts* weight = facts.operand("weight");
  if (input == nullptr || weight == nullptr) return std::nullopt;
  const std::int64_t rank = std::ssize(weight->shape);
  if (op == Family::Linear) return compare({input, -1}, {weight, -1});
  if (op == Family::Convolution) {
    const Axis channels{input, 1 - rank};
    if (facts.value("transposed").value_or(0) != 0) return compare(channels, {weight, 0});
    return compare(channels, {weight, 1}, std::llround(facts.value("groups").value_or(1)));
  }
  if (op == Family::ChannelNorm) return compare({input, 1}, {weight, 0});
  if (op == Family::LayerNorm) {
    for (std::int64_t dim = -1; dim >= -rank; --dim) {
      if (auto found = compare({input, dim}, {weight, dim})) return found;
    }
  }
  return std::nullopt;
}

Mismatch pair_mismatch(Family op, const OpFacts& facts, const TensorFacts& a,
                       const TensorFacts& b) {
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
    if (auto found = compare({&a, dim}, {&b, dim})) return found;
  }
  return std::nullopt;
}

template <class Differs>
Mismatch first_pair(const OpFacts& facts, Differs differs) {
  for (auto a = facts.operands.begin(); a != facts.operands.end(); ++a) {
    for (auto b = a + 1; b != facts.operands.end(); ++b) {
      if (a->shape.empty() || b->shape.empty()) continue;  // Numbers go with anything.
      if (Mismatch found = differs(*a, *b)) return found;
    }
  }
  return std::nullopt;
}

Mismatch shape_mismatch(Family op, const OpFacts& facts, std::string_view error) {
  const auto& operands = facts.operands;
  if (operands.size() < 2) return std::nullopt;
  if (op == Family::MatrixProduct) {
    const TensorFacts& right = operands.back();
    return compare({&operands[operands.size() - 2], -1},
                   {&right, right.shape.size() > 1 ? -2 : -1});
  }
  if (op == Family::ClassLoss) return compare({operands.data(), 0}, {&operands[1], 0});
  if (op == Family::Concatenate || op == Family::Stack ||
      contains_any(error, {"must match the size", "broadcast"})) {
    return first_pair(facts,
                      [&](const auto& a, const auto& b) { return pair_mismatch(op, facts, a, b); });
  }
  return layer_mismatch(op, facts);
}

}  // namespace

std::optional<std::string> find_mismatch(Family op, const OpFacts& facts, std::string_view error) {
  if (auto found = shape_mismatch(op, facts, error)) return found;
  // Many ops accept mixed devices or dtypes, so a difference counts only if torch objected to it.
  return first_pair(facts, [&](const TensorFacts& a, const TensorFacts& b) -> Mismatch {
    if (a.device != b.device && contains_any(error, {"device", "should be the same"})) {
      return fmt::format("{} is on {}, but {} is on {}", a.name, a.device, b.name, b.device);
    }
    if (a.dtype != b.dtype && (a.largest > 0 || b.largest > 0) && contains(error, "type") &&
        op != Family::Embedding && op != Family::ClassLoss) {
      return fmt::format("{} is {}, but {} is {}", a.name, a.dtype, b.name, b.dtype);
    }
    return std::nullopt;
  });
}

}  // namespace torchblame::detail
