#include "cuda_assert/kernels/elements.h"

#include <algorithm>

namespace torchblame::detail {
namespace {

abi::Index width_of(const Memory& memory) {
  return static_cast<abi::Index>(memory.impl->itemsize());
}

abi::Index byte_stride(const Memory& memory, std::size_t dim, std::size_t rank) {
  const Layout& layout = memory.layout;
  if (dim + layout.sizes.size() < rank) return 0;
  const std::size_t own = dim + layout.sizes.size() - rank;
  return layout.sizes[own] == 1 ? 0 : layout.strides[own] * width_of(memory);
}

}  // namespace

bool describe_elements(std::span<const Memory> operands, std::span<const std::int64_t> sizes,
                       abi::Shape& shape, abi::View* views) {
  shape = {.numel = 1, .rank = 0, .sizes = {1}};
  for (std::size_t i = 0; i < operands.size(); ++i) {
    views[i] = {reinterpret_cast<const char*>(operands[i].layout.data), width_of(operands[i]), {}};
  }
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] == 1) continue;
    shape.numel *= sizes[dim];
    bool merges = shape.rank > 0;
    for (std::size_t i = 0; merges && i < operands.size(); ++i) {
      merges = views[i].strides[shape.rank - 1] ==
               byte_stride(operands[i], dim, sizes.size()) * sizes[dim];
    }
    if (!merges && shape.rank == abi::kMaxRank) return false;
    if (!merges) shape.sizes[shape.rank++] = 1;
    shape.sizes[shape.rank - 1] *= sizes[dim];
    for (std::size_t i = 0; i < operands.size(); ++i) {
      views[i].strides[shape.rank - 1] = byte_stride(operands[i], dim, sizes.size());
    }
  }
  shape.rank = std::max<abi::Index>(shape.rank, 1);
  return true;
}

static_assert(abi::kMaxOperands == kMaxCheckOperands);

bool describe_predicate(std::span<const Memory> operands, std::span<const std::int64_t> sizes,
                        std::span<const Keyword> keywords, abi::PredicateArgs& args) {
  for (std::size_t i = 0; i < keywords.size(); ++i) {
    if (const double* real = std::get_if<double>(&keywords[i].second)) {
      args.scalars[i].real = *real;
    } else {
      args.scalars[i].integer =
          std::visit([](auto value) { return static_cast<abi::Index>(value); }, keywords[i].second);
    }
  }
  return describe_elements(operands, sizes, args.shape, args.operands);
}

bool describe_values(const Memory& memory, abi::Shape& shape, abi::View& view) {
  const Layout& layout = memory.layout;
  const abi::Index width = layout.encoding->width;
  if (memory.region.dense) {
    const abi::Index count = memory.impl->numel() * layout.lanes;
    shape = {count, 1, {count}};
    view = {reinterpret_cast<const char*>(layout.data), width, {width}};
    return true;
  }
  if (!describe_elements({&memory, 1}, layout.sizes, shape, &view)) return false;
  view.width = width;
  if (layout.lanes == 1) return true;
  if (shape.rank == abi::kMaxRank) return false;
  shape.numel *= layout.lanes;
  shape.sizes[shape.rank] = layout.lanes;
  view.strides[shape.rank++] = width;
  return true;
}

}  // namespace torchblame::detail
