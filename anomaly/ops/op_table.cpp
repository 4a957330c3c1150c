#include "anomaly/ops/op_table.h"

#include <array>
#include <cctype>
#include <string>
#include <unordered_map>

#include "exceptions/report/text.h"

namespace torchblame::detail {
namespace {

// One row serves all variants of an op: in place, `out=` and `_foreach_`. An op needs no row to be
// observed and blamed. A row lets the observer skip scans, and lets a report say more.
constexpr auto kRows = std::to_array<OpRow>({
    // Arithmetic.
    {.stem = "abs", .traits = kMakesNoNan, .growth = Growth::NoLarger},
    {.stem = "neg", .traits = kMakesNoNan, .growth = Growth::NoLarger, .math = Math::Negate},
    {.stem = "add",
     .traits = kMakesNoNan | kInfIsOverflow | kTakesSparse,
     .growth = Growth::Sum,
     .math = Math::Add},
    {.stem = "sub",
     .traits = kMakesNoNan | kInfIsOverflow | kTakesSparse,
     .growth = Growth::Sum,
     .math = Math::Subtract},
    {.stem = "rsub", .growth = Growth::Sum, .math = Math::SubtractFrom},
    {.stem = "mul",
     .family = Family::Multiply,
     .traits = kMakesNoNan | kInfIsOverflow,
     .growth = Growth::Product,
     .math = Math::Multiply},
    {.stem = "addcmul",
     .traits = kInfIsOverflow,
     .growth = Growth::Product,
     .math = Math::AddScaled},
    {.stem = "lerp", .traits = kInfIsOverflow, .growth = Growth::Blend, .math = Math::AddScaled},
    {.stem = "div", .family = Family::Divide, .growth = Growth::Quotient, .math = Math::Divide},
    {.stem = "addcdiv", .family = Family::DivideAndAdd, .math = Math::AddScaled},
    {.stem = "floor_divide", .family = Family::Remainder},
    {.stem = "fmod", .family = Family::Remainder},
    {.stem = "remainder", .family = Family::Remainder},
    {.stem = "reciprocal", .family = Family::Reciprocal},
    {.stem = "pow", .family = Family::Power, .growth = Growth::Power, .math = Math::Power},
    {.stem = "sqrt", .family = Family::SquareRoot, .traits = kKeepsZeros},
    {.stem = "rsqrt", .family = Family::ReciprocalRoot},
    {.stem = "clamp", .traits = kMakesNoNan, .math = Math::Clamp},
    {.stem = "clamp_max", .traits = kMakesNoNan, .math = Math::Clamp},
    {.stem = "clamp_min", .traits = kMakesNoNan, .math = Math::Clamp},

    // Functions of one value.
    {.stem = "exp", .family = Family::Exp, .traits = kMakesNoNan | kUnderflows},
    {.stem = "expm1", .family = Family::Exp},
    {.stem = "cosh", .traits = kInfIsOverflow},
    {.stem = "exp2", .traits = kInfIsOverflow},
    {.stem = "sinh", .traits = kInfIsOverflow},
    {.stem = "log", .family = Family::Log},
    {.stem = "log10", .family = Family::Log},
    {.stem = "log2", .family = Family::Log},
    {.stem = "acos", .family = Family::ArcSine},
    {.stem = "asin", .family = Family::ArcSine},
    {.stem = "atanh", .family = Family::ArcTanh},
    {.stem = "cos", .growth = Growth::Unit},
    {.stem = "sin", .growth = Growth::Unit},
    {.stem = "relu", .traits = kMakesNoNan, .growth = Growth::NoLarger},
    {.stem = "sigmoid",
     .traits = kMakesNoNan | kUnderflows,
     .growth = Growth::Unit,
     .math = Math::Sigmoid},
    {.stem = "tanh", .traits = kMakesNoNan, .growth = Growth::Unit},
    {.stem = "ceil", .math = Math::Round},
    {.stem = "floor", .math = Math::Round},
    {.stem = "round", .math = Math::Round},
    {.stem = "sgn", .math = Math::Round},
    {.stem = "sign", .math = Math::Round},
    {.stem = "trunc", .math = Math::Round},
    {.stem = "log_sigmoid", .math = Math::LogSigmoid},
    {.stem = "softplus", .traits = kUnderflows},
    {.stem = "silu", .growth = Growth::NoLarger},
    {.stem = "threshold_backward", .growth = Growth::NoLarger},
    {.stem = "gelu", .growth = Growth::Cubic},
    {.stem = "gelu_backward", .growth = Growth::Cubic},
    {.stem = "sigmoid_backward", .growth = Growth::Cubic},
    {.stem = "silu_backward", .growth = Growth::Cubic},
    {.stem = "tanh_backward", .growth = Growth::Cubic},

    // Reductions.
    {.stem = "sum",
     .traits = kInfIsOverflow | kKeepsZeros,
     .growth = Growth::SumOfProducts,
     .math = Math::Sum},
    {.stem = "mean",
     .family = Family::Mean,
     .traits = kInfIsOverflow | kKeepsZeros,
     .math = Math::Mean},
    {.stem = "cumprod", .traits = kInfIsOverflow},
    {.stem = "cumsum", .traits = kInfIsOverflow},
    {.stem = "linalg_vector_norm", .traits = kInfIsOverflow},
    {.stem = "prod", .traits = kInfIsOverflow},
    {.stem = "norm", .traits = kInfIsOverflow | kReduces},
    {.stem = "max", .traits = kReduces, .math = Math::PickLargest},
    {.stem = "argmax", .math = Math::IndexOfLargest},
    {.stem = "powsum", .traits = kReduces},
    {.stem = "std", .family = Family::StandardDeviation, .traits = kInfIsOverflow},
    {.stem = "std_mean", .family = Family::StandardDeviation},
    {.stem = "var", .family = Family::Variance, .traits = kInfIsOverflow},
    {.stem = "var_mean", .family = Family::Variance},
    {.stem = "max_pool2d_with_indices", .growth = Growth::NoLarger},

    // Layers.
    {.stem = "mm",
     .family = Family::MatrixProduct,
     .traits = kInfIsOverflow | kReduces,
     .growth = Growth::SumOfProducts},
    {.stem = "addmm",
     .family = Family::MatrixProduct,
     .traits = kInfIsOverflow,
     .growth = Growth::SumOfProducts},
    {.stem = "baddbmm",
     .family = Family::MatrixProduct,
     .traits = kInfIsOverflow,
     .growth = Growth::SumOfProducts},
    {.stem = "bmm",
     .family = Family::MatrixProduct,
     .traits = kInfIsOverflow,
     .growth = Growth::SumOfProducts},
    {.stem = "addmv", .family = Family::MatrixProduct, .traits = kInfIsOverflow},
    {.stem = "matmul", .family = Family::MatrixProduct},
    {.stem = "dot", .family = Family::MatrixProduct, .traits = kInfIsOverflow},
    {.stem = "mv", .family = Family::MatrixProduct, .traits = kInfIsOverflow},
    {.stem = "linear", .family = Family::Linear},
    {.stem = "convolution",
     .family = Family::Convolution,
     .traits = kInfIsOverflow,
     .growth = Growth::SumOfProducts},
    {.stem = "convolution_backward", .traits = kInfIsOverflow},
    {.stem = "embedding",
     .family = Family::Embedding,
     .traits = kCopies | kSelects,
     .indexing = Indexing::Rows},
    {.stem = "batch_norm", .family = Family::ChannelNorm, .special = Special::BatchNorm},
    {.stem = "cudnn_batch_norm", .family = Family::ChannelNorm, .special = Special::BatchNorm},
    {.stem = "miopen_batch_norm", .family = Family::ChannelNorm, .special = Special::BatchNorm},
    {.stem = "batch_norm_gather_stats", .special = Special::BatchNorm},
    {.stem = "batch_norm_gather_stats_with_counts", .special = Special::BatchNorm},
    {.stem = "batch_norm_update_stats", .special = Special::BatchNorm},
    {.stem = "batch_norm_legit", .family = Family::ChannelNorm},
    {.stem = "batch_norm_legit_no_training", .family = Family::ChannelNorm},
    {.stem = "batch_norm_no_update", .family = Family::ChannelNorm},
    {.stem = "batch_norm_with_update", .family = Family::ChannelNorm},
    {.stem = "group_norm", .family = Family::ChannelNorm},
    {.stem = "fused_rms_norm", .family = Family::LayerNorm},
    {.stem = "layer_norm", .family = Family::LayerNorm},
    {.stem = "rms_norm", .family = Family::LayerNorm},

    // Softmax and attention.
    {.stem = "softmax",
     .family = Family::Softmax,
     .traits = kTakesMasks | kUnderflows,
     .growth = Growth::Unit,
     .math = Math::Softmax},
    {.stem = "log_softmax",
     .family = Family::Softmax,
     .traits = kTakesMasks,
     .math = Math::LogSoftmax},
    {.stem = "safe_softmax", .traits = kTakesMasks, .growth = Growth::Unit},
    {.stem = "log_softmax_backward_data", .traits = kTakesMasks},
    {.stem = "masked_softmax", .traits = kTakesMasks},
    {.stem = "masked_softmax_backward", .traits = kTakesMasks},
    {.stem = "softmax_backward_data", .traits = kTakesMasks},
    {.stem = "sparse_log_softmax", .traits = kTakesMasks},
    {.stem = "sparse_softmax", .traits = kTakesMasks},
    {.stem = "multi_head_attention", .traits = kTakesMasks},
    {.stem = "cudnn_attention", .traits = kTakesMasks | kPadsStatistics},
    {.stem = "cudnn_attention_backward", .traits = kTakesMasks},
    {.stem = "efficient_attention", .traits = kTakesMasks | kPadsStatistics},
    {.stem = "efficient_attention_backward", .traits = kTakesMasks},
    {.stem = "flash_attention", .traits = kTakesMasks | kPadsStatistics},
    {.stem = "flash_attention_backward", .traits = kTakesMasks},
    {.stem = "scaled_dot_product_cudnn_attention", .traits = kTakesMasks | kPadsStatistics},
    {.stem = "scaled_dot_product_cudnn_attention_backward", .traits = kTakesMasks},
    {.stem = "scaled_dot_product_efficient_attention", .traits = kTakesMasks | kPadsStatistics},
    {.stem = "scaled_dot_product_efficient_attention_backward", .traits = kTakesMasks},
    {.stem = "scaled_dot_product_flash_attention", .traits = kTakesMasks | kPadsStatistics},
    {.stem = "scaled_dot_product_flash_attention_backward", .traits = kTakesMasks},
    {.stem = "scaled_dot_product_flash_attention_for_cpu", .traits = kTakesMasks},
    {.stem = "scaled_dot_product_flash_attention_for_cpu_backward", .traits = kTakesMasks},
    {.stem = "scaled_dot_product_fused_attention_overrideable",
     .traits = kTakesMasks | kPadsStatistics},
    {.stem = "scaled_dot_product_fused_attention_overrideable_backward", .traits = kTakesMasks},

    // Products of groups of rows, as for experts.
    {.stem = "grouped_mm", .traits = kLeavesGaps},
    {.stem = "scaled_grouped_mm", .traits = kLeavesGaps},
    {.stem = "scaled_grouped_mm_v2", .traits = kLeavesGaps},

    // Losses.
    {.stem = "nll_loss", .family = Family::ClassLoss, .indexing = Indexing::Classes},
    {.stem = "nll_loss2d", .family = Family::ClassLoss, .indexing = Indexing::Classes},
    {.stem = "ctc_loss", .family = Family::Ctc},
    {.stem = "mse_loss", .family = Family::Loss, .traits = kInfIsOverflow},
    {.stem = "mse_loss_backward", .traits = kInfIsOverflow},
    {.stem = "binary_cross_entropy", .family = Family::Loss, .traits = kAssertsFinite},
    {.stem = "binary_cross_entropy_with_logits",
     .family = Family::Loss,
     .math = Math::LossOfLogits},
    {.stem = "huber_loss", .family = Family::Loss},
    {.stem = "multi_margin_loss", .family = Family::Loss},
    {.stem = "multilabel_margin_loss", .family = Family::Loss},
    {.stem = "smooth_l1_loss", .family = Family::Loss},
    {.stem = "soft_margin_loss", .family = Family::Loss},

    // Copies and selections.
    {.stem = "copy",
     .family = Family::Copy,
     .traits = kCopies | kInfIsOverflow | kPointwise | kFills | kSelects,
     .growth = Growth::NoLarger,
     .special = Special::Transfer},
    {.stem = "pin_memory",
     .family = Family::PinMemory,
     .traits = kCopies | kSelects,
     .special = Special::Transfer},
    {.stem = "cat", .family = Family::Concatenate, .traits = kCopies, .growth = Growth::NoLarger},
    {.stem = "stack", .family = Family::Stack, .traits = kCopies, .growth = Growth::NoLarger},
    {.stem = "where",
     .family = Family::Where,
     .traits = kCopies | kPointwise,
     .growth = Growth::NoLarger},
    {.stem = "masked_fill",
     .family = Family::MaskedFill,
     .traits = kCopies | kPointwise,
     .growth = Growth::NoLarger},
    {.stem = "clone",
     .traits = kCopies | kSelects,
     .growth = Growth::NoLarger,
     .math = Math::Clone},
    {.stem = "constant_pad_nd", .traits = kCopies, .growth = Growth::NoLarger},
    {.stem = "select_backward", .traits = kCopies, .growth = Growth::NoLarger},
    {.stem = "slice_backward", .traits = kCopies, .growth = Growth::NoLarger},
    {.stem = "chunk_cat", .traits = kCopies},
    {.stem = "flip", .traits = kCopies | kSelects},
    {.stem = "masked_scatter", .traits = kCopies},
    {.stem = "masked_select", .traits = kCopies | kSelects},
    {.stem = "pixel_shuffle", .traits = kCopies},
    {.stem = "pixel_unshuffle", .traits = kCopies},
    {.stem = "reflection_pad1d", .traits = kCopies},
    {.stem = "reflection_pad2d", .traits = kCopies},
    {.stem = "reflection_pad3d", .traits = kCopies},
    {.stem = "repeat", .traits = kCopies | kSelects},
    {.stem = "replication_pad1d", .traits = kCopies},
    {.stem = "replication_pad2d", .traits = kCopies},
    {.stem = "replication_pad3d", .traits = kCopies},
    {.stem = "roll", .traits = kCopies | kSelects},
    {.stem = "slice", .traits = kCopies},
    {.stem = "sort", .traits = kCopies},
    {.stem = "split_with_sizes_copy", .traits = kCopies},
    {.stem = "topk", .traits = kCopies, .math = Math::PickLargest},
    {.stem = "tril", .traits = kCopies},
    {.stem = "triu", .traits = kCopies},

    // Ops that take indices.
    {.stem = "index", .traits = kCopies | kSelects, .indexing = Indexing::Advanced},
    {.stem = "index_put", .traits = kCopies, .indexing = Indexing::Advanced},
    {.stem = "index_put_impl", .traits = kCopies, .indexing = Indexing::Advanced},
    {.stem = "put", .traits = kCopies, .indexing = Indexing::Flat},
    {.stem = "take", .traits = kCopies | kSelects, .indexing = Indexing::Flat},
    {.stem = "index_copy", .traits = kCopies, .indexing = Indexing::Slices},
    {.stem = "index_select", .traits = kCopies | kSelects, .indexing = Indexing::Slices},
    {.stem = "embedding_renorm", .indexing = Indexing::Rows, .special = Special::Renorm},
    {.stem = "index_add", .indexing = Indexing::Slices},
    {.stem = "index_reduce", .indexing = Indexing::Slices},
    {.stem = "index_fill", .traits = kCopies, .indexing = Indexing::SlicesFromEitherEnd},
    {.stem = "gather", .traits = kCopies | kSelects, .indexing = Indexing::Elements},
    {.stem = "scatter", .traits = kCopies, .indexing = Indexing::Elements, .math = Math::Scatter},
    {.stem = "scatter_add", .indexing = Indexing::Elements},
    {.stem = "scatter_reduce", .indexing = Indexing::Elements},

    {.stem = "dropout", .math = Math::Dropout},

    // Ops that fill a tensor.
    {.stem = "fill", .traits = kCopies | kFills, .growth = Growth::Unrecorded, .math = Math::Fill},
    {.stem = "zero", .traits = kCopies | kFills, .growth = Growth::Unrecorded, .math = Math::Zero},
    {.stem = "bernoulli", .traits = kFills, .growth = Growth::Unit},
    {.stem = "cauchy", .traits = kFills},
    {.stem = "exponential", .traits = kFills},
    {.stem = "geometric", .traits = kFills},
    {.stem = "log_normal", .traits = kFills},
    {.stem = "normal", .traits = kFills},
    {.stem = "random", .traits = kFills},
    {.stem = "uniform", .traits = kFills},

    // Optimizers and loss scaling.
    {.stem = "amp_foreach_non_finite_check_and_unscale", .traits = kColumns},
    {.stem = "fused_adagrad", .traits = kColumns, .math = Math::FusedStep},
    {.stem = "fused_adam", .traits = kColumns, .math = Math::FusedStep},
    {.stem = "fused_adamw", .traits = kColumns, .math = Math::FusedStep},
    {.stem = "fused_sgd", .traits = kColumns, .math = Math::FusedStep},

    // Ops that raise because of a value.
    {.stem = "assert_async", .family = Family::Assertion, .watch = Watch::OutOfPlace},
    {.stem = "multinomial", .traits = kAssertsFinite},
    {.stem = "linalg_check_errors", .family = Family::StatusCheck, .watch = Watch::OutOfPlace},
    {.stem = "linalg_cholesky_ex", .family = Family::Factorization},
    {.stem = "linalg_eig", .family = Family::Factorization},
    {.stem = "linalg_eigh", .family = Family::Factorization},
    {.stem = "linalg_inv_ex", .family = Family::Factorization},
    {.stem = "linalg_ldl_factor_ex", .family = Family::Factorization},
    {.stem = "linalg_lstsq", .family = Family::Factorization},
    {.stem = "linalg_lu", .family = Family::Factorization},
    {.stem = "linalg_lu_factor_ex", .family = Family::Factorization},
    {.stem = "linalg_solve_ex", .family = Family::Factorization},
    {.stem = "linalg_svd", .family = Family::Factorization},

    // Ops by which a program deals with values that are not finite. `isfinite` is made of these.
    {.stem = "eq", .special = Special::Test, .math = Math::TellNan},
    {.stem = "ge", .special = Special::Test},
    {.stem = "gt", .special = Special::Test},
    {.stem = "isinf", .special = Special::Test},
    {.stem = "isnan", .special = Special::Test, .math = Math::TellNan},
    {.stem = "isneginf", .special = Special::Test},
    {.stem = "isposinf", .special = Special::Test},
    {.stem = "le", .special = Special::Test},
    {.stem = "lt", .special = Special::Test},
    {.stem = "ne", .special = Special::Test, .math = Math::TellNan},
    {.stem = "nan_to_num", .special = Special::Repair},
    {.stem = "nanmedian", .special = Special::Repair},
    {.stem = "nansum", .special = Special::Repair},

    // Ops by which a value enters or leaves a graph.
    {.stem = "detach", .special = Special::Detach, .watch = Watch::OutOfPlace},
    {.stem = "lift_fresh", .traits = kCopies, .special = Special::Lift, .watch = Watch::OutOfPlace},
    {.stem = "local_scalar_dense", .special = Special::Item, .watch = Watch::OutOfPlace},

    // Ops that change no value.
    {.stem = "squeeze", .traits = kCopies, .growth = Growth::NoLarger, .watch = Watch::InPlace},
    {.stem = "t", .traits = kCopies, .growth = Growth::NoLarger, .watch = Watch::InPlace},
    {.stem = "transpose",
     .traits = kCopies | kPermutes,
     .growth = Growth::NoLarger,
     .watch = Watch::InPlace},
    {.stem = "unsqueeze",
     .traits = kCopies,
     .growth = Growth::NoLarger,
     .watch = Watch::InPlace,
     .math = Math::Unsqueeze},
    {.stem = "expand", .math = Math::Expand},
    {.stem = "permute", .traits = kPermutes},
    {.stem = "view", .family = Family::Reshape},
    {.stem = "coalesced", .watch = Watch::Never},
    {.stem = "copy_from_and_resize", .watch = Watch::Never},
    {.stem = "empty_like", .watch = Watch::Never},
    {.stem = "empty_quantized", .watch = Watch::Never},
    {.stem = "nested_view_from_buffer", .watch = Watch::Never},
    {.stem = "nested_view_from_buffer_copy", .watch = Watch::Never},
    {.stem = "nested_view_from_jagged", .watch = Watch::Never},
    {.stem = "nested_view_from_jagged_copy", .watch = Watch::Never},
    {.stem = "new_empty", .watch = Watch::Never},
    {.stem = "new_empty_strided", .watch = Watch::Never},
    {.stem = "new_zeros_with_same_feature_meta", .watch = Watch::Never},
    {.stem = "record_stream", .watch = Watch::Never},
    {.stem = "reshape_alias", .family = Family::Reshape, .watch = Watch::Never},
    {.stem = "reshape_alias_copy", .watch = Watch::Never},
    {.stem = "resize", .watch = Watch::Never},
    {.stem = "resize_as", .watch = Watch::Never},
    {.stem = "resize_as_sparse", .watch = Watch::Never},
    {.stem = "resize_output", .watch = Watch::Never},
    {.stem = "set", .watch = Watch::Never},
    {.stem = "set_data", .watch = Watch::Never},
    {.stem = "sparse_coo_tensor_with_dims_and_tensors", .watch = Watch::Never},
    {.stem = "sparse_resize", .watch = Watch::Never},
    {.stem = "sparse_resize_and_clear", .watch = Watch::Never},
    {.stem = "unsafe_split", .watch = Watch::Never},
    {.stem = "unsafe_split_with_sizes", .watch = Watch::Never},
    {.stem = "unsafe_view", .family = Family::Reshape, .watch = Watch::Never},
    {.stem = "empty", .watch = Watch::Never},
    {.stem = "empty_affine_quantized", .watch = Watch::Never},
    {.stem = "empty_per_channel_affine_quantized", .watch = Watch::Never},
    {.stem = "empty_permuted", .watch = Watch::Never},
    {.stem = "empty_strided", .watch = Watch::Never},
    {.stem = "prims::resize", .watch = Watch::Never},

    // Collectives.
    {.stem = "c10d::allreduce_", .traits = kSendsTarget, .special = Special::Collective},
    {.stem = "c10d::allreduce_coalesced_", .traits = kSendsTarget, .special = Special::Collective},
    {.stem = "c10d::broadcast_",
     .traits = kSendsTarget,
     .special = Special::Collective,
     .math = Math::Broadcast},
    {.stem = "c10d::reduce_", .traits = kSendsTarget, .special = Special::Collective},
    {.stem = "c10d::_reduce_scatter_base_", .traits = kShards, .special = Special::Collective},
    {.stem = "c10d::reduce_scatter_", .traits = kShards, .special = Special::Collective},
    {.stem = "c10d::reduce_scatter_tensor_coalesced_",
     .traits = kShards,
     .special = Special::Collective},
    {.stem = "c10d::_allgather_base_", .special = Special::Collective},
    {.stem = "c10d::allgather_", .special = Special::Collective},
    {.stem = "c10d::allgather_coalesced_", .special = Special::Collective},
    {.stem = "c10d::allgather_into_tensor_coalesced_", .special = Special::Collective},
    {.stem = "c10d::alltoall_", .special = Special::Collective},
    {.stem = "c10d::alltoall_base_", .special = Special::Collective},
    {.stem = "c10d::gather_", .special = Special::Collective},
    {.stem = "c10d::recv_", .special = Special::Collective},
    {.stem = "c10d::recv_any_source_", .special = Special::Collective},
    {.stem = "c10d::scatter_", .special = Special::Collective},

    // Calls that are logged like ops.
    {.stem = kCompiledGraph, .family = Family::CompiledGraph},
    {.stem = kBackwardCall, .special = Special::Backward},
    {.stem = kNumPyCall, .special = Special::ToNumPy},
    {.stem = kListCall, .special = Special::ToList},
});

constexpr OpRow kUnlisted{};
constexpr OpRow kImitation{.traits = kReadsOnlyForm};
constexpr OpRow kUnobserved{.watch = Watch::Never};

// The ops of these namespaces compute nothing, or are seen through others, unless they have a row.
bool is_unobserved_namespace(std::string_view name) {
  return is_one_of(
      name, {"c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd", "_dtensor",
             "inductor", "profiler", "symm_mem", "torchblame"});
}

}  // namespace

std::string_view stem_of(std::string_view name) {
  if (!name.starts_with("aten::")) return name;
  for (const std::string_view prefix : {"aten::", "_", "foreach_", "native_"}) {
    if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
  }
  for (const std::string_view suffix : {"_", "_forward"}) {
    if (name.ends_with(suffix)) name.remove_suffix(suffix.size());
  }
  return name;
}

const OpRow& row_of(std::string_view name) {
  static const auto& by_stem = *[] {
    auto* index = new std::unordered_map<std::string_view, const OpRow*>();
    for (const OpRow& row : kRows) index->emplace(row.stem, &row);
    return index;
  }();
  if (const auto found = by_stem.find(stem_of(name)); found != by_stem.end()) return *found->second;
  if (name.starts_with("aten::new_") || (name.starts_with("aten::") && name.ends_with("_like")))
    return kImitation;
  const auto end = name.find("::");
  return end != std::string_view::npos && is_unobserved_namespace(name.substr(0, end)) ? kUnobserved
                                                                                       : kUnlisted;
}

// torch names a node after its op in camel case, and then adds "Backward" and a number.
std::string op_of_node(std::string_view name) {
  constexpr std::string_view kSuffix = "Backward";
  const std::string_view unnumbered = name.substr(0, name.find_last_not_of("0123456789") + 1);
  if (unnumbered == name || !unnumbered.ends_with(kSuffix)) return {};
  std::string op = "aten::";
  for (const unsigned char letter : unnumbered.substr(0, unnumbered.size() - kSuffix.size())) {
    if (std::isupper(letter) != 0) op += '_';
    op += static_cast<char>(std::tolower(letter));
  }
  return std::string(stem_of(op));
}

const OpRow& row_of_node(std::string_view name) {
  return row_of("aten::" + op_of_node(name));
}

std::span<const OpRow> op_rows() {
  return kRows;
}

}  // namespace torchblame::detail
