#include "anomaly/makers/forms.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <vector>

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxOpsOfCall = 64;

// A tensor that has what is followed. For a size, `dim` says where.
struct Carrier {
  Sight sight;
  std::size_t dim = 0;
};

using Sights = std::vector<Sight>;

Sights operands_of(const Making& making) {
  Sights sights;
  for (const Glimpse& operand : making.operands()) sights.push_back(making.sight_of(operand));
  return sights;
}

std::optional<Lead> end_of_form(const Making& making) {
  if (making.act == Act::Fills)
    return Lead{&making, Reach::FirstFilled, std::nullopt, making.result.form};
  return end_at(making);
}

std::optional<Lead> follow_storage(const History& history, Sight sight, Property property) {
  const Form wanted = sight.tensor.form;
  for (const Making* last = nullptr;;) {
    const Making* root = history.root_of(sight);
    if (root == nullptr) return lost_after(last);
    if (root->act != Act::Makes || property == Property::Inference) return end_of_form(*root);
    Sights carriers = operands_of(*root);
    if (root->op->has(kSelects) && carriers.size() > 1) carriers.resize(1);
    std::erase_if(carriers, [&](const Sight& each) {
      const Form& form = each.tensor.form;
      return property == Property::Dtype ? form.type != wanted.type
                                         : form.device() != wanted.device();
    });
    if (carriers.empty()) return end_at(*root);
    // A tensor with no dimensions gives way to the others in type promotion.
    sight = *std::ranges::max_element(carriers, {}, [&](const Sight& each) {
      return std::pair(each.tensor.form.rank > 0, history.root_of(each) != nullptr);
    });
    last = root;
  }
}

std::int64_t elements_before(const Form& form, std::size_t dim) {
  const auto leading = form.shape().first(dim);
  return std::accumulate(leading.begin(), leading.end(), std::int64_t{1}, std::multiplies<>());
}

// Follows one of the three properties of a shape.
class ShapeFollower {
 public:
  ShapeFollower(const History& history, const Offender& offender)
      : history_(history), offender_(offender) {}

  std::optional<Lead> follow(Carrier carrier) const {
    Form left_call = carrier.sight.tensor.form;
    for (const Making* last = nullptr;;) {
      const Making* making = history_.shaper_of(carrier.sight);
      if (making == nullptr ||
          (!making->result.form.has_sizes() && offender_.property != Property::Rank))
        return lost_after(last);
      if (making->act == Act::Fills || making->act == Act::Adopts) return end_of_form(*making);
      if (last == nullptr || last->call != making->call) left_call = making->result.form;
      std::optional<Carrier> source = among_operands(*making, carrier.dim);
      const Sights inputs = source ? Sights() : inputs_of_call(*making);
      // A function may reshape its input on the way, and give it its old shape back.
      if (!source && has_inner_steps(*making))
        source = aligned(inputs, making->result.form, carrier.dim);
      if (!source) {
        Lead lead = end_at(*making);
        lead.before = inputs.empty() ? std::nullopt : std::optional(inputs.front().tensor.form);
        lead.after = left_call;
        return lead;
      }
      carrier = *source;
      last = making;
    }
  }

 private:
  const Making* inner_step(const Making& making, const Sight& operand) const {
    const Making* maker = history_.shaper_of(operand);
    return maker != nullptr && maker->call == making.call && maker->act != Act::Fills ? maker
                                                                                      : nullptr;
  }

  bool has_inner_steps(const Making& making) const {
    return std::ranges::any_of(operands_of(making), [&](const Sight& each) {
      return inner_step(making, each) != nullptr;
    });
  }

  // The tensors that the call of `making` was given. Weights and biases come last.
  Sights inputs_of_call(const Making& making) const {
    Sights inputs;
    std::vector<const Making*> steps{&making};
    for (std::size_t next = 0; next < steps.size() && next < kMaxOpsOfCall; ++next) {
      for (const Sight& operand : data_first(*steps[next])) {
        if (const Making* step = inner_step(making, operand)) {
          steps.push_back(step);
        } else {
          inputs.push_back(operand);
        }
      }
    }
    std::ranges::stable_partition(inputs, [&](const Sight& each) { return !is_weight(each); });
    return inputs;
  }

  // It requires grad, and no op has given it a graph.
  bool is_weight(const Sight& sight) const {
    const Making* root = history_.root_of(sight);
    return sight.tensor.requires_grad && (root == nullptr || !root->result.requires_grad);
  }

  // `addmm` and its kin take the bias first.
  static Sights data_first(const Making& making) {
    Sights operands = operands_of(making);
    if (making.op->family == Family::MatrixProduct && operands.size() == 3)
      std::ranges::rotate(operands, operands.begin() + 1);
    return operands;
  }

  std::optional<Carrier> among_operands(const Making& making, std::size_t dim) const {
    Sights operands = data_first(making);
    const Form& result = making.result.form;
    if (operands.empty()) return std::nullopt;
    const Family family = making.op->family;
    const bool is_layer = family == Family::MatrixProduct || family == Family::Convolution ||
                          family == Family::Embedding;
    if (offender_.property == Property::Size) {
      if (is_layer && operands.size() > 1) return in_layer(family, operands, result, dim);
      if (family == Family::Reshape) return in_reshaped(operands[0], result, dim);
      if (making.op->has(kPermutes)) return in_permuted(operands[0], result, dim);
    }
    if (is_layer) operands = {operands[family == Family::Embedding ? operands.size() - 1 : 0]};
    // The result of indexing has the shape of its indices.
    if (making.op->takes_indices() && making.op->has(kSelects) &&
        offender_.property == Property::Size)
      std::ranges::reverse(operands);
    return aligned(operands, result, dim);
  }

  static std::optional<Carrier> at(const Sight& operand, std::int64_t dim, std::int32_t size) {
    const auto shape = operand.tensor.form.shape();
    if (dim < 0 || dim >= std::ssize(shape) || shape[static_cast<std::size_t>(dim)] != size)
      return std::nullopt;
    return Carrier{operand, static_cast<std::size_t>(dim)};
  }

  static std::optional<Carrier> in_layer(Family family, const Sights& operands, const Form& result,
                                         std::size_t dim) {
    const std::int32_t size = result.sizes[dim];
    const auto place = static_cast<std::int64_t>(dim);
    const bool is_last = dim + 1 == result.rank;
    const std::int64_t second_rank = operands[1].tensor.form.rank;
    if (family == Family::Embedding)
      return is_last ? at(operands[0], 1, size) : at(operands[1], place, size);
    if (family == Family::Convolution) {
      if (dim != 1) return at(operands[0], place, size);
      const auto filters = at(operands[1], 0, size);
      return filters ? filters : at(operands[1], 1, size);
    }
    return is_last && second_rank > 1 ? at(operands[1], second_rank - 1, size)
                                      : at(operands[0], place, size);
  }

  static std::optional<Carrier> in_reshaped(const Sight& operand, const Form& result,
                                            std::size_t dim) {
    const Form& form = operand.tensor.form;
    for (std::size_t own = 0; own < form.shape().size(); ++own) {
      if (form.sizes[own] == result.sizes[dim] &&
          elements_before(form, own) == elements_before(result, dim))
        return Carrier{operand, own};
    }
    return std::nullopt;
  }

  // The order is at fault if the size that is needed was in the right place before.
  std::optional<Carrier> in_permuted(const Sight& operand, const Form& result,
                                     std::size_t dim) const {
    const auto shape = operand.tensor.form.shape();
    const auto place = static_cast<std::int64_t>(dim);
    if (auto unmoved = at(operand, place, result.sizes[dim])) return unmoved;
    if (at(operand, place, static_cast<std::int32_t>(offender_.needs)) && !is_weight(operand))
      return std::nullopt;
    return at(operand, std::ranges::find(shape, result.sizes[dim]) - shape.begin(),
              result.sizes[dim]);
  }

  std::optional<Carrier> aligned(const Sights& operands, const Form& result,
                                 std::size_t dim) const {
    for (const Sight& operand : operands) {
      const Form& form = operand.tensor.form;
      if (offender_.property == Property::Size) {
        const auto place = static_cast<std::int64_t>(dim);
        if (auto from_end = at(operand, place + form.rank - result.rank, result.sizes[dim]))
          return from_end;
        if (auto from_start = at(operand, place, result.sizes[dim])) return from_start;
      } else if (form.rank == result.rank &&
                 (offender_.property == Property::Rank || form.sizes == result.sizes) &&
                 (&operand == operands.data() || !is_weight(operand))) {
        return Carrier{operand};
      }
    }
    return std::nullopt;
  }

  const History& history_;
  const Offender& offender_;
};

}  // namespace

std::optional<Lead> follow_form(const History& history, const Sight& operand,
                                const Offender& offender) {
  if (!is_of_shape(offender.property)) return follow_storage(history, operand, offender.property);
  return ShapeFollower(history, offender).follow({operand, static_cast<std::size_t>(offender.dim)});
}

}  // namespace torchblame::detail
