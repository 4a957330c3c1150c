#include "exceptions/rules/offenders.h"

#include <algorithm>

#include "exceptions/report/text.h"
#include "exceptions/rules/torch_messages.h"

namespace torchblame::detail {
namespace {

// If more operands fit a message, it does not tell which is meant.
constexpr std::size_t kMaxAccused = 2;

using Positions = std::vector<std::size_t>;

template <class Fits>
Positions those_that(const OpFacts& facts, Fits fits) {
  Positions found;
  for (std::size_t i = 0; i < facts.operands.size(); ++i) {
    if (!facts.operands[i].is_number && fits(facts.operands[i])) found.push_back(i);
  }
  return found;
}

bool is_named_in(std::string_view error, const TensorFacts& operand) {
  return mentions(error, operand.argument) ||
         (operand.argument == "self" && mentions(error, "input"));
}

// This keeps those that the message calls by name, if it calls any.
Positions narrowed(const Positions& positions, const OpFacts& facts, std::string_view error) {
  Positions named = positions;
  std::erase_if(named, [&](std::size_t i) { return !is_named_in(error, facts.operands[i]); });
  return named.empty() ? positions : named;
}

std::vector<Accused> accuse(const OpFacts& facts, const Positions& positions, Property property) {
  std::vector<Accused> accused;
  if (positions.size() > kMaxAccused) return accused;
  for (const std::size_t i : positions) accused.push_back({i, {facts.operands[i], property}});
  return accused;
}

void set_size(Offender& offender, std::int64_t dim, std::int64_t needs) {
  offender.property = Property::Size;
  offender.dim = dim;
  offender.needs = needs;
}

// Two shapes that must be the same are told apart by what differs.
std::vector<Accused> accuse_of_shape(const OpFacts& facts, const Positions& positions) {
  std::vector<Accused> accused = accuse(facts, positions, Property::Shape);
  if (accused.size() != 2) return accused;
  Offender& a = accused[0].offender;
  Offender& b = accused[1].offender;
  if (a.tensor.shape.size() != b.tensor.shape.size()) {
    a.property = b.property = Property::Rank;
  } else if (const auto [left, right] = std::ranges::mismatch(a.tensor.shape, b.tensor.shape);
             left != a.tensor.shape.end()) {
    set_size(a, left - a.tensor.shape.begin(), *right);
    set_size(b, a.dim, *left);
  }
  return accused;
}

std::vector<Accused> of_mismatch(const OpFacts& facts, const Mismatch& mismatch) {
  const Property property =
      mismatch.in == Mismatch::In::Device ? Property::Device : Property::Dtype;
  std::vector<Accused> accused = accuse(facts, {mismatch.left, mismatch.right}, property);
  if (mismatch.in != Mismatch::In::Size) return accused;
  const std::int64_t has =
      facts.operands[mismatch.left].shape[static_cast<std::size_t>(mismatch.dim)];
  set_size(accused[0].offender, mismatch.dim, mismatch.needs);
  set_size(accused[1].offender, mismatch.right_dim, has);
  return accused;
}

// Either the index is too large, or the layer that it goes into is too small.
std::vector<Accused> of_index(const OpFacts& facts, const BadIndex& index) {
  std::vector<Accused> accused = accuse(facts, {index.operand}, Property::Value);
  const bool has_classes = index.limit.of == IndexLimit::Of::Classes;
  if (index.value < index.limit.size || index.operand == 0 ||
      (!has_classes && index.limit.of != IndexLimit::Of::EmbeddingRows))
    return accused;
  Offender layer{.tensor = facts.operands[0], .is_limit = true};
  set_size(layer, has_classes && layer.tensor.shape.size() > 1 ? 1 : 0, index.value + 1);
  if (!layer.tensor.shape.empty()) accused.push_back({0, std::move(layer)});
  return accused;
}

bool holds_indices(const TensorFacts& operand) {
  return operand.argument.starts_with("ind") || operand.argument == "target";
}

std::vector<Accused> of_dtype(Family op, const OpFacts& facts, std::string_view error) {
  Positions found = those_that(facts, [&](const TensorFacts& each) {
    const bool wants_integers = op == Family::ClassLoss || each.argument != "target";
    return holds_indices(each) && wants_integers && each.dtype != "int64" &&
           (mentions_dtype(error, "int64") || mentions(error, "index"));
  });
  if (found.empty()) {
    found = narrowed(
        those_that(facts,
                   [&](const TensorFacts& each) { return mentions_dtype(error, each.dtype); }),
        facts, error);
  }
  return accuse(facts, found, Property::Dtype);
}

std::vector<Accused> of_rank(const OpFacts& facts, std::string_view error) {
  Positions found = those_that(facts, [&](const TensorFacts& each) {
    return !each.is_parameter && mentions_shape(error, each.shape);
  });
  if (found.empty())
    found = narrowed(those_that(facts, [](const TensorFacts& each) { return !each.is_parameter; }),
                     facts, error);
  // Of a list of tensors, the first stands for all that agree with it.
  if (found.size() > kMaxAccused) {
    const std::size_t rank = facts.operands[found[0]].shape.size();
    found.erase(
        std::remove_if(found.begin() + 1, found.end(),
                       [&](std::size_t i) { return facts.operands[i].shape.size() == rank; }),
        found.end());
    if (found.size() == 1) return {};
    found.resize(kMaxAccused);
  }
  return accuse(facts, found, Property::Rank);
}

}  // namespace

std::vector<Accused> find_offenders(Family op, const FailedOp& failed, std::string_view error) {
  const OpFacts& facts = failed.facts;
  const Positions all = those_that(facts, [](const TensorFacts&) { return true; });
  if (failed.bad_index) return of_index(facts, *failed.bad_index);
  if (is_about_inference(error))
    return accuse(facts,
                  those_that(facts, [](const TensorFacts& each) { return each.is_inference; }),
                  Property::Inference);
  if (is_about_ranks(error)) return of_rank(facts, error);
  if (failed.mismatch) return of_mismatch(facts, *failed.mismatch);
  if (is_about_values(error)) {
    const Positions named = narrowed(all, facts, error);
    return named.size() == 1 ? accuse(facts, named, Property::Value) : std::vector<Accused>();
  }
  if (is_about_devices(error) && all.size() == 1) return accuse(facts, all, Property::Device);
  if (is_about_dtypes(error)) {
    if (auto accused = of_dtype(op, facts, error); !accused.empty()) return accused;
  }
  if (!is_about_shapes(error)) return {};
  const Positions shown =
      those_that(facts, [&](const TensorFacts& each) { return mentions_shape(error, each.shape); });
  return accuse_of_shape(facts, shown.empty() && all.size() == 1 ? all : shown);
}

std::vector<Accused> accuse_all(const OpFacts& facts, Property property) {
  const Positions all = those_that(facts, [](const TensorFacts&) { return true; });
  return accuse(facts, all, property);
}

}  // namespace torchblame::detail
