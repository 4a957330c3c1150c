#include "anomaly/ops/op_info.h"

#include <algorithm>
#include <utility>

#include "exceptions/text.h"

namespace torchblame::detail {
namespace {

std::string stem_of(std::string_view name) {
  if (!name.starts_with("aten::")) return std::string(name);
  for (const std::string_view prefix : {"aten::", "_", "foreach_", "native_"}) {
    if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
  }
  for (const std::string_view suffix : {"_", "_forward"}) {
    if (name.ends_with(suffix)) name.remove_suffix(suffix.size());
  }
  return std::string(name);
}

Special special_of(const OpInfo& op) {
  if (op.name.starts_with("c10d::")) return Special::Collective;
  if (op.name == "aten::detach") return Special::Detach;
  if (op.name == "aten::_local_scalar_dense") return Special::Item;
  if (op.name == "aten::lift_fresh") return Special::Lift;
  if (is_one_of(op.stem, {"copy", "pin_memory"})) return Special::Transfer;
  if (is_one_of(op.name,
                {"aten::native_batch_norm", "aten::cudnn_batch_norm", "aten::miopen_batch_norm",
                 "aten::batch_norm_update_stats", "aten::batch_norm_gather_stats",
                 "aten::batch_norm_gather_stats_with_counts"})) {
    return Special::BatchNorm;
  }
  return Special::None;
}

// In place these count as writes, though they change no value.
bool only_reshapes(std::string_view stem) {
  return is_one_of(stem, {"squeeze", "unsqueeze", "t", "transpose"});
}

bool only_moves(std::string_view stem) {
  return only_reshapes(stem) || contains_any(stem, {"_pad1d", "_pad2d", "_pad3d"}) ||
         is_one_of(stem, {"copy",
                          "clone",
                          "cat",
                          "stack",
                          "index",
                          "index_select",
                          "gather",
                          "take",
                          "embedding",
                          "index_put",
                          "index_put_impl",
                          "index_copy",
                          "index_fill",
                          "scatter",
                          "put",
                          "masked_fill",
                          "masked_select",
                          "masked_scatter",
                          "where",
                          "fill",
                          "zero",
                          "flip",
                          "roll",
                          "repeat",
                          "tril",
                          "triu",
                          "constant_pad_nd",
                          "sort",
                          "topk",
                          "pin_memory",
                          "slice_backward",
                          "select_backward",
                          "pixel_shuffle",
                          "pixel_unshuffle",
                          "chunk_cat",
                          "split_with_sizes_copy"});
}

Growth growth_of(std::string_view stem) {
  if (is_one_of(stem, {"fill", "zero"})) return Growth::Unrecorded;
  if (is_one_of(stem, {"copy", "clone", "cat", "stack", "neg", "abs", "relu", "silu",
                       "threshold_backward", "max_pool2d_with_indices", "where", "masked_fill",
                       "slice_backward", "select_backward", "constant_pad_nd"})) {
    return Growth::Same;
  }
  if (only_reshapes(stem)) return Growth::Same;
  if (is_one_of(stem, {"tanh", "sigmoid", "softmax", "safe_softmax", "sin", "cos", "bernoulli"})) {
    return Growth::Unit;
  }
  if (is_one_of(stem, {"add", "sub", "rsub"})) return Growth::Sum;
  if (stem == "lerp") return Growth::Blend;
  if (is_one_of(stem, {"mul", "addcmul"})) return Growth::Product;
  if (is_one_of(stem,
                {"gelu", "tanh_backward", "sigmoid_backward", "gelu_backward", "silu_backward"})) {
    return Growth::Cubic;
  }
  if (is_one_of(stem, {"sum", "mm", "addmm", "bmm", "baddbmm", "convolution"})) {
    return Growth::SumOfProducts;
  }
  if (stem == "pow") return Growth::Power;
  return stem == "div" ? Growth::Quotient : Growth::Unknown;
}

}  // namespace

OpInfo describe_op(std::string name, std::vector<ArgumentInfo> arguments, bool pointwise) {
  OpInfo op;
  op.name = std::move(name);
  op.stem = stem_of(op.name);
  op.arguments = std::move(arguments);
  op.special = special_of(op);
  op.custom = !op.name.starts_with("aten::") && op.special != Special::Collective;
  op.per_element = contains_any(op.name, {"_foreach_", "aten::_fused_ada", "aten::_fused_sgd"});
  op.growth = op.per_element ? Growth::Unknown : growth_of(op.stem);
  op.only_copies = only_moves(op.stem);
  op.cannot_make_nan =
      op.only_copies || is_one_of(op.stem, {"add", "sub", "mul", "neg", "abs", "relu", "clamp",
                                            "clamp_min", "clamp_max", "exp", "tanh", "sigmoid"});
  op.pointwise = pointwise || is_one_of(op.stem, {"copy", "masked_fill", "where"}) ||
                 (op.name.starts_with("aten::_foreach_") &&
                  !is_one_of(op.stem, {"norm", "max", "powsum", "mm"}));
  op.indexes =
      is_one_of(op.stem, {"embedding", "index", "index_put", "index_put_impl", "index_select",
                          "index_add", "index_copy", "index_fill", "gather", "scatter",
                          "scatter_add", "scatter_reduce", "take", "nll_loss", "nll_loss2d"});

  const bool fills =
      is_one_of(op.stem, {"copy", "fill", "zero", "normal", "uniform", "bernoulli", "random",
                          "exponential", "cauchy", "log_normal", "geometric"});
  for (std::size_t i = 0; i < std::min<std::size_t>(op.arguments.size(), 64); ++i) {
    ArgumentInfo& argument = op.arguments[i];
    if (fills && argument.access == Access::Update) argument.access = Access::Overwrite;
    if (op.special == Special::BatchNorm && argument.name.starts_with("running_")) {
      argument.access = Access::Update;
    }
    if (argument.access != Access::Read) op.written |= std::uint64_t{1} << i;
    if (argument.access == Access::Overwrite) op.overwritten |= std::uint64_t{1} << i;
  }
  return op;
}

}  // namespace torchblame::detail
