#include "anomaly/ops/footprint.h"

#include <ATen/ExpandUtils.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

namespace torchblame::detail {
namespace {

// A write of more than this share of its target is followed by the faster scan of all of it.
constexpr std::int64_t kMinRatio = 4;

bool is_sparse_source(const Operand& operand) {
  return operand.access == Access::Read && operand.tensor->layout() != c10::kStrided;
}

std::optional<Memory> readable(const at::Tensor& tensor) {
  return tensor.is_cpu() && !tensor.is_neg() ? memory_of(tensor) : std::nullopt;
}

bool is_mask(const Memory& index) {
  return index.type == c10::kBool || index.type == c10::kByte;
}

std::int64_t wrapped(std::int64_t index, std::int64_t size) {
  return index < 0 ? index + size : index;
}

// The values come in row-major order.
std::vector<std::int64_t> read_indices(c10::ScalarType type, const Layout& layout) {
  std::vector<std::int64_t> values(static_cast<std::size_t>(c10::multiply_integers(layout.sizes)));
  const auto read = [&](const auto* data) {
    if (layout.sizes.size() == 1 && layout.strides[0] == 1)
      return void(std::copy_n(data, values.size(), values.data()));
    std::int64_t* next = values.data();
    each_element(layout, [&](std::int64_t offset) { return (*next++ = data[offset]), true; });
  };
  if (type == c10::kLong) {
    read(reinterpret_cast<const std::int64_t*>(layout.data));
  } else {
    read(reinterpret_cast<const std::int32_t*>(layout.data));
  }
  return values;
}

std::vector<std::int64_t> broadcast(std::vector<std::int64_t> values, c10::IntArrayRef shape,
                                    c10::IntArrayRef to) {
  if (shape == to) return values;
  if (c10::multiply_integers(to) == 0) return {};
  std::vector<std::int64_t> strides(to.size(), 0);
  std::int64_t stride = 1;
  for (std::size_t back = 1; back <= shape.size(); stride *= shape[shape.size() - back++]) {
    if (shape[shape.size() - back] != 1) strides[to.size() - back] = stride;
  }
  return read_indices(c10::kLong, {reinterpret_cast<const std::byte*>(values.data()),
                                   nullptr,
                                   1,
                                   {to.data(), to.size()},
                                   {strides.data(), strides.size()}});
}

}  // namespace

// Each function gives false for a call that it cannot follow, or that has written too much to be
// worth it.
class FootprintBuilder {
 public:
  explicit FootprintBuilder(const Memory& target)
      : footprint(target), layout_(target.layout), numel_(target.impl->numel()) {}

  bool add_indexed(const Call& call) {
    if (call.op.indexing == Indexing::Advanced) return add_advanced(call);
    const at::Tensor* index = call.tensor(call.op.indexing == Indexing::Rows ? "indices" : "index");
    if (index != nullptr && index->numel() == 0) return true;
    const auto memory = index == nullptr ? std::nullopt : readable(*index);
    if (!memory || layout_.sizes.empty()) return false;
    if (call.op.indexing == Indexing::Flat) return add_flat(*memory);
    const auto dim = static_cast<std::size_t>(
        wrapped(std::llround(call.number("dim").value_or(0)), std::ssize(layout_.sizes)));
    if (call.op.indexing == Indexing::Elements) return add_scattered(*memory, dim);
    slice_all_but(dim, dim + 1);
    return add_axis(*memory, memory->layout, dim);
  }

  bool add_sparse(const at::Tensor& sparse) {
    if (!sparse.is_cpu() || !std::ranges::equal(sparse.sizes(), layout_.sizes)) return false;
    const c10::TensorImpl* impl = sparse.unsafeGetTensorImpl();
    if (const auto* coo = dynamic_cast<const at::SparseTensorImpl*>(impl))
      return add_coordinates(*coo);
    const auto* csr = dynamic_cast<const at::SparseCsrTensorImpl*>(impl);
    return csr != nullptr && sparse.layout() == c10::kSparseCsr && layout_.sizes.size() == 2 &&
           add_rows(*csr);
  }

  Footprint footprint;

 private:
  bool is_small(std::int64_t slices) const {
    return slices <= numel_ / kMinRatio / c10::multiply_integers(footprint.sizes_);
  }

  void slice_along(std::int64_t size, std::size_t dim) {
    footprint.sizes_.push_back(size);
    footprint.strides_.push_back(layout_.strides[dim]);
  }

  void slice_all_but(std::size_t first, std::size_t end) {
    for (std::size_t dim = 0; dim < layout_.sizes.size(); ++dim) {
      if (dim < first || dim >= end) slice_along(layout_.sizes[dim], dim);
    }
  }

  // Adds offsets that have some shape to those so far, with broadcasting.
  bool add_offsets(std::vector<std::int64_t> offsets, c10::IntArrayRef shape) {
    if (!shape_) {
      shape_.emplace(shape);
      footprint.offsets_ = std::move(offsets);
      return true;
    }
    const c10::DimVector both = at::infer_size_dimvector(*shape_, shape);
    if (!is_small(c10::multiply_integers(both))) return false;
    footprint.offsets_ = broadcast(std::move(footprint.offsets_), *shape_, both);
    std::ranges::transform(footprint.offsets_, broadcast(std::move(offsets), shape, both),
                           footprint.offsets_.begin(), std::plus<>());
    shape_ = both;
    return true;
  }

  // `positions` is the layout of `index`, or of a part of it.
  bool add_axis(const Memory& index, const Layout& positions, std::size_t dim) {
    const c10::IntArrayRef shape(positions.sizes.data(), positions.sizes.size());
    if (!is_small(c10::multiply_integers(shape))) return false;
    std::vector<std::int64_t> offsets = read_indices(index.type, positions);
    const std::int64_t size = layout_.sizes[dim];
    const std::int64_t stride = layout_.strides[dim];
    for (std::int64_t& each : offsets) each = wrapped(each, size) * stride;
    return add_offsets(std::move(offsets), shape);
  }

  bool add_mask(const Memory& mask, std::size_t first_dim) {
    std::vector<std::int64_t> offsets;
    const Layout& flags = mask.layout;
    if (!mask.impl->is_contiguous()) return false;
    const std::byte* end = flags.data + mask.impl->numel();
    for (const std::byte* at = flags.data;
         (at = std::find_if(at, end, [](std::byte flag) { return flag != std::byte{0}; })) != end;
         ++at) {
      if (!is_small(std::ssize(offsets))) return false;
      offsets.push_back(offset_of(at - flags.data, first_dim, flags.sizes.size()));
    }
    const std::int64_t count = std::ssize(offsets);
    return add_offsets(std::move(offsets), count);
  }

  // The offset of the element that is number `flat` in some of the target's dimensions.
  std::int64_t offset_of(std::int64_t flat, std::size_t first_dim, std::size_t dims) const {
    std::int64_t offset = 0;
    for (std::size_t dim = first_dim + dims; dim-- > first_dim; flat /= layout_.sizes[dim]) {
      offset += flat % layout_.sizes[dim] * layout_.strides[dim];
    }
    return offset;
  }

  bool add_advanced(const Call& call) {
    std::vector<std::pair<Memory, std::size_t>> axes;
    std::size_t dim = 0;
    std::int32_t column = 0;
    for (const Operand& operand : call.operands) {
      if (operand.column == kNoColumn) continue;
      if (operand.tensor->numel() == 0) return true;
      const auto memory = readable(*operand.tensor);
      if (!memory) return false;
      for (; column < operand.column; ++column, ++dim) slice_along(layout_.sizes[dim], dim);
      axes.emplace_back(*memory, dim);
      dim += is_mask(*memory) ? memory->layout.sizes.size() : 1;
      ++column;
    }
    for (; dim < layout_.sizes.size(); ++dim) slice_along(layout_.sizes[dim], dim);
    return !axes.empty() && std::ranges::all_of(axes, [&](const auto& axis) {
      const auto& [index, first_dim] = axis;
      return is_mask(index) ? add_mask(index, first_dim) : add_axis(index, index.layout, first_dim);
    });
  }

  bool add_flat(const Memory& index) {
    if (!is_small(index.impl->numel())) return false;
    footprint.offsets_ = read_indices(index.type, index.layout);
    for (std::int64_t& each : footprint.offsets_)
      each = offset_of(wrapped(each, numel_), 0, layout_.sizes.size());
    return true;
  }

  // An index is often expanded along the other dimensions, which then form slices.
  bool add_scattered(const Memory& index, std::size_t dim) {
    if (index.layout.sizes.size() != layout_.sizes.size()) return false;
    c10::DimVector shape(index.impl->sizes());
    c10::DimVector own_strides(layout_.strides.begin(), layout_.strides.end());
    own_strides[dim] = 0;
    for (std::size_t other = 0; other < shape.size(); ++other) {
      if (other != dim && index.layout.strides[other] == 0)
        slice_along(std::exchange(shape[other], 1), other);
    }
    Layout positions = index.layout;
    positions.sizes = {shape.data(), shape.size()};
    if (!add_axis(index, positions, dim)) return false;
    if (shape.size() == 1) return true;
    positions.strides = {own_strides.data(), own_strides.size()};
    auto next = footprint.offsets_.begin();
    each_element(positions, [&](std::int64_t offset) { return (*next++ += offset), true; });
    return true;
  }

  bool add_coordinates(const at::SparseTensorImpl& sparse) {
    if (sparse.nnz() == 0) return true;
    const auto indices = readable(sparse.indices());
    if (!indices) return false;
    const auto sparse_dims = static_cast<std::size_t>(sparse.sparse_dim());
    slice_all_but(0, sparse_dims);
    Layout row = indices->layout;
    row.sizes = row.sizes.subspan(1);
    row.strides = row.strides.subspan(1);
    for (std::size_t dim = 0; dim < sparse_dims; ++dim) {
      if (!add_axis(*indices, row, dim)) return false;
      row.data += indices->layout.strides[0] * std::int64_t{sizeof(std::int64_t)};
    }
    return true;
  }

  bool add_rows(const at::SparseCsrTensorImpl& sparse) {
    const auto ends = readable(sparse.compressed_indices());
    const auto columns = readable(sparse.plain_indices());
    if (!ends || !columns || !add_axis(*columns, columns->layout, 1)) return false;
    const std::vector<std::int64_t> starts = read_indices(ends->type, ends->layout);
    for (std::size_t row = 0; row + 1 < starts.size(); ++row) {
      for (auto at = std::max<std::int64_t>(starts[row], 0);
           at < std::min(starts[row + 1], std::ssize(footprint.offsets_)); ++at) {
        footprint.offsets_[static_cast<std::size_t>(at)] +=
            static_cast<std::int64_t>(row) * layout_.strides[0];
      }
    }
    return true;
  }

  const Layout& layout_;
  std::int64_t numel_;
  std::optional<c10::DimVector> shape_;  // The offsets so far have this shape.
};

bool may_write_part(const Call& call) {
  return call.op.takes_indices() ||
         (call.op.has(kTakesSparse) && std::ranges::any_of(call.operands, is_sparse_source));
}

std::optional<Footprint> Footprint::of(const Call& call, const Operand& result,
                                       const Memory& target) {
  if (result.access != Access::Update || target.impl != result.tensor->unsafeGetTensorImpl())
    return std::nullopt;
  FootprintBuilder builder(target);
  bool is_known = call.op.takes_indices() && builder.add_indexed(call);
  if (call.op.has(kTakesSparse)) {
    const Selection sources = call.feeding(&result);
    is_known = is_sparse_source(*sources.back()) && builder.add_sparse(*sources.back()->tensor);
  }
  if (!is_known) return std::nullopt;
  // torch does not validate the indices of a sparse tensor, and we must not read past the target.
  const Region hull = builder.footprint.hull(false);
  if (hull.begin < target.region.begin || hull.end > target.region.end) return std::nullopt;
  return std::move(builder.footprint);
}

Layout Footprint::slice() const {
  Layout slice = target_.layout;
  slice.sizes = {sizes_.data(), sizes_.size()};
  slice.strides = {strides_.data(), strides_.size()};
  return slice;
}

Scan Footprint::scan() const {
  return scan_at(slice(), offsets_);
}

Region Footprint::hull(bool of_non_finite_only) const {
  std::int64_t first = std::numeric_limits<std::int64_t>::max();
  std::int64_t last = std::numeric_limits<std::int64_t>::min();
  std::int64_t slices = 0;
  for (const std::int64_t& offset : offsets_) {
    if (of_non_finite_only && scan_at(slice(), {&offset, 1}).kinds == 0) continue;
    ++slices;
    first = std::min(first, offset);
    last = std::max(last, offset);
  }
  Region region = target_.region;
  region.dense = false;
  region.count = slices * c10::multiply_integers(sizes_);
  region.end = region.begin;
  if (first > last) return region;
  for (std::size_t dim = 0; dim < sizes_.size(); ++dim) last += (sizes_[dim] - 1) * strides_[dim];
  const auto width = static_cast<std::int64_t>(target_.impl->itemsize());
  region.end += (last + 1) * width;
  region.begin += first * width;
  return region;
}

}  // namespace torchblame::detail
