#include "anomaly/graph/forms.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <tuple>
#include <vector>

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxOpsOfCall = 64;

// A tensor that has what is followed. For a size, `dim` says where.
struct Carrier {
  TensorRead read;
  std::size_t dim = 0;
};

using Reads = std::vector<TensorRead>;

Reads operands_of(const Value& made) {
  return {made.reads.begin(), made.reads.end()};
}

std::uint32_t call_of(const Value& made) {
  return made.call_key != 0 ? made.call_key : made.trace.call_key();
}

std::optional<TrailEnd> end_of_form(const Value& made) {
  if (made.act == Act::Fills) return TrailEnd{&made, Reach::FirstFilled};
  return end_at(made);
}

// A weight requires grad, and no op has given it a graph.
bool is_weight(const TensorRead& read) {
  const Value* root = root_of(read);
  return read.requires_grad && (root == nullptr || !root->has_graph);
}

// The data that an op has widened to the dtype of a constant. A wide batch that meets a narrow
// weight or a narrow constant was wrong before.
const TensorRead* promoted_by(const Value& made, const TensorRead& wide) {
  const auto found = std::ranges::find_if(made.reads, [&](const TensorRead& each) {
    return each.form().type != wide.form().type && encoding_of(each.form().type) != nullptr &&
           each.value->numel >= wide.value->numel && each.requires_grad >= wide.requires_grad &&
           !is_weight(each);
  });
  return found == made.reads.end() ? nullptr : &*found;
}

std::optional<TrailEnd> follow_storage(TensorRead read, Property property) {
  const Form wanted = read.form();
  const Value* promoter = nullptr;
  const TensorRead* promoted = nullptr;
  const auto with_promotion = [&](std::optional<TrailEnd> end) {
    if (end) std::tie(end->promoter, end->promoted) = std::pair(promoter, promoted);
    return end;
  };
  for (const Value* last = nullptr;;) {
    const Value* root = root_of(read);
    if (root == nullptr) return with_promotion(lost_after(last));
    if (root->act != Act::Makes || property == Property::Inference)
      return with_promotion(end_of_form(*root));
    Reads carriers = operands_of(*root);
    if (root->op->has(kSelects) && carriers.size() > 1) carriers.resize(1);
    std::erase_if(carriers, [&](const TensorRead& each) {
      const Form& form = each.form();
      return property == Property::Dtype ? form.type != wanted.type : form.device != wanted.device;
    });
    if (carriers.empty()) return with_promotion(end_at(*root));
    // A tensor with no dimensions gives way to the others in type promotion.
    read = *std::ranges::max_element(carriers, {}, [&](const TensorRead& each) {
      return std::pair(each.form().rank() > 0, root_of(each) != nullptr);
    });
    const TensorRead* narrow = property == Property::Dtype ? promoted_by(*root, read) : nullptr;
    if (narrow != nullptr) std::tie(promoter, promoted) = std::pair(root, narrow);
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
  explicit ShapeFollower(const Offender& offender) : offender_(offender) {}

  std::optional<TrailEnd> follow(Carrier carrier) const {
    Form left_call = carrier.read.form();
    std::size_t dim = carrier.dim;
    const auto in_dim = [&](std::optional<TrailEnd> end) {
      if (end) end->dim = dim;
      return end;
    };
    for (const Value* last = nullptr;;) {
      const Value* made = shaper_of(carrier.read);
      if (made == nullptr) return in_dim(lost_after(last));
      dim = carrier.dim;
      if (made->act == Act::Fills || made->act == Act::Adopts) return in_dim(end_of_form(*made));
      if (last == nullptr || call_of(*last) != call_of(*made)) left_call = made->form;
      std::optional<Carrier> source = among_operands(*made, carrier.dim);
      const Reads inputs = source ? Reads() : inputs_of_call(*made);
      // A function may reshape its input on the way, and give it its old shape back.
      if (!source && has_inner_steps(*made)) source = aligned(inputs, made->form, carrier.dim);
      if (!source) {
        TrailEnd end = end_at(*made);
        end.before = inputs.empty() ? std::nullopt : std::optional(inputs.front().form());
        end.after = std::move(left_call);
        return in_dim(end);
      }
      carrier = *source;
      last = made;
    }
  }

 private:
  static const Value* inner_step(const Value& made, const TensorRead& operand) {
    const Value* maker = shaper_of(operand);
    return maker != nullptr && call_of(*maker) == call_of(made) && maker->act != Act::Fills
               ? maker
               : nullptr;
  }

  static bool has_inner_steps(const Value& made) {
    return std::ranges::any_of(operands_of(made), [&](const TensorRead& each) {
      return inner_step(made, each) != nullptr;
    });
  }

  // The tensors that the call of `made` was given. Weights and biases come last.
  static Reads inputs_of_call(const Value& made) {
    Reads inputs;
    std::vector<const Value*> steps{&made};
    for (std::size_t next = 0; next < steps.size() && next < kMaxOpsOfCall; ++next) {
      for (const TensorRead& operand : data_first(*steps[next])) {
        if (const Value* step = inner_step(made, operand)) {
          steps.push_back(step);
        } else {
          inputs.push_back(operand);
        }
      }
    }
    std::ranges::stable_partition(inputs, [&](const TensorRead& each) { return !is_weight(each); });
    return inputs;
  }

  // `addmm` and its kin take the bias first.
  static Reads data_first(const Value& made) {
    Reads operands = operands_of(made);
    if (made.op->family == Family::MatrixProduct && operands.size() == 3)
      std::ranges::rotate(operands, operands.begin() + 1);
    return operands;
  }

  std::optional<Carrier> among_operands(const Value& made, std::size_t dim) const {
    Reads operands = data_first(made);
    const Form& result = made.form;
    if (operands.empty()) return std::nullopt;
    const Family family = made.op->family;
    const bool is_layer = family == Family::MatrixProduct || family == Family::Convolution ||
                          family == Family::Embedding;
    if (offender_.property == Property::Size) {
      if (is_layer && operands.size() > 1) return in_layer(family, operands, result, dim);
      if (family == Family::Reshape) return in_reshaped(operands[0], result, dim);
      if (made.op->has(kPermutes)) return in_permuted(operands[0], result, dim);
    }
    if (is_layer) operands = {operands[family == Family::Embedding ? operands.size() - 1 : 0]};
    // The result of indexing has the shape of its indices.
    if (made.op->takes_indices() && made.op->has(kSelects) && offender_.property == Property::Size)
      std::ranges::reverse(operands);
    return aligned(operands, result, dim);
  }

  static std::optional<Carrier> at(const TensorRead& operand, std::int64_t dim, std::int64_t size) {
    const auto shape = operand.form().shape();
    if (dim < 0 || dim >= std::ssize(shape) || shape[static_cast<std::size_t>(dim)] != size)
      return std::nullopt;
    return Carrier{operand, static_cast<std::size_t>(dim)};
  }

  static std::optional<Carrier> in_layer(Family family, const Reads& operands, const Form& result,
                                         std::size_t dim) {
    const std::int64_t size = result.sizes[dim];
    const auto place = static_cast<std::int64_t>(dim);
    const bool is_last = place + 1 == result.rank();
    const std::int64_t second_rank = operands[1].form().rank();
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

  static std::optional<Carrier> in_reshaped(const TensorRead& operand, const Form& result,
                                            std::size_t dim) {
    const Form& form = operand.form();
    for (std::size_t own = 0; own < form.shape().size(); ++own) {
      if (form.sizes[own] == result.sizes[dim] &&
          elements_before(form, own) == elements_before(result, dim))
        return Carrier{operand, own};
    }
    return std::nullopt;
  }

  // The order is at fault if the size that is needed was in the right place before.
  std::optional<Carrier> in_permuted(const TensorRead& operand, const Form& result,
                                     std::size_t dim) const {
    const auto shape = operand.form().shape();
    const auto place = static_cast<std::int64_t>(dim);
    if (auto unmoved = at(operand, place, result.sizes[dim])) return unmoved;
    if (at(operand, place, offender_.needs) && !is_weight(operand)) return std::nullopt;
    return at(operand, std::ranges::find(shape, result.sizes[dim]) - shape.begin(),
              result.sizes[dim]);
  }

  std::optional<Carrier> aligned(const Reads& operands, const Form& result, std::size_t dim) const {
    for (const TensorRead& operand : operands) {
      const Form& form = operand.form();
      if (offender_.property == Property::Size) {
        const auto place = static_cast<std::int64_t>(dim);
        if (auto from_end = at(operand, place + form.rank() - result.rank(), result.sizes[dim]))
          return from_end;
        if (auto from_start = at(operand, place, result.sizes[dim])) return from_start;
      } else if (form.rank() == result.rank() &&
                 (offender_.property == Property::Rank || form.sizes == result.sizes) &&
                 (&operand == operands.data() || !is_weight(operand))) {
        return Carrier{operand};
      }
    }
    return std::nullopt;
  }

  const Offender& offender_;
};

}  // namespace

std::optional<TrailEnd> follow_form(const TensorRead& operand, const Offender& offender) {
  if (!is_of_shape(offender.property)) return follow_storage(operand, offender.property);
  return ShapeFollower(offender).follow({operand, static_cast<std::size_t>(offender.dim)});
}

}  // namespace torchblame::detail
