#include "anomaly/tensors/weak_view.h"

#include <utility>

namespace torchblame::detail {

WeakView::WeakView(const Memory& memory)
    : storage_(memory.region.weak_storage()),
      region_(memory.region),
      storage_bytes_(static_cast<const c10::StorageImpl*>(region_.storage)->nbytes()),
      type_(memory.type),
      device_(memory.impl->device()),
      offset_(memory.impl->storage_offset()),
      sizes_(memory.layout.sizes.begin(), memory.layout.sizes.end()),
      strides_(memory.layout.strides.begin(), memory.layout.strides.end()) {
  region_.known = storage_.id();
}

WeakView::WeakView(const at::Tensor& tensor)
    : type_(tensor.scalar_type()), device_(tensor.device()) {
  if (!tensor.is_nested() && !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides())
    sizes_ = c10::DimVector(tensor.sizes());
}

WeakView::WeakView(WeakStorage storage, std::size_t storage_bytes, Form form,
                   c10::IntArrayRef strides, std::int64_t offset, bool is_dense)
    : type_(form.type),
      device_(form.device),
      offset_(offset),
      sizes_(std::move(form.sizes)),
      strides_(strides) {
  if (!storage || numel() == 0) return;
  const auto width = static_cast<std::int64_t>(c10::elementSize(type_));
  region_ = {storage.last_address(),
             &kStorageTraits,
             offset * width,
             (offset + extent_of(sizes_, strides)) * width,
             is_dense,
             numel(),
             storage.id()};
  storage_ = std::move(storage);
  storage_bytes_ = storage_bytes;
}

at::Tensor WeakView::lock() const {
  const void* held = hold_if_alive(storage_);
  if (held == nullptr) return {};
  c10::Storage storage(
      c10::weak_intrusive_ptr<c10::StorageImpl>::reclaim(
          const_cast<c10::StorageImpl*>(static_cast<const c10::StorageImpl*>(held)))
          .lock());
  return storage ? over(std::move(storage)) : at::Tensor();
}

at::Tensor WeakView::over(c10::Storage storage) const {
  const c10::DispatchKeySet keys(c10::computeDispatchKey(type_, c10::kStrided, storage.device()));
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, std::move(storage), keys, c10::scalarTypeToTypeMeta(type_));
  view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes_, strides_, offset_);
  return view;
}

bool WeakView::has_layout_of(const at::Tensor& tensor) const {
  return tensor.scalar_type() == type_ && tensor.storage_offset() == offset_ &&
         tensor.sizes() == sizes() && tensor.strides() == c10::IntArrayRef(strides_);
}

bool WeakView::has_values_of(const WeakView& other) const {
  return region_.begin == other.region_.begin && region_.end == other.region_.end &&
         encoding_of(type_) == encoding_of(other.type_) &&
         ((region_.dense && other.region_.dense) ||
          (sizes_ == other.sizes_ && strides_ == other.strides_));
}

bool WeakView::contains(const WeakView& other) const {
  return has_values_of(other) || (region_.dense && region_.begin <= other.region_.begin &&
                                  other.region_.end <= region_.end);
}

WeakView weak_view_of(const at::Tensor& tensor) {
  const auto memory = memory_of(tensor);
  return memory ? WeakView(*memory) : WeakView(tensor);
}

std::vector<WeakView> weak_views_of(const at::Tensor& tensor) {
  std::vector<WeakView> views;
  for (const at::Tensor& part : unwrapped(tensor)) {
    if (const auto memory = memory_of(part)) views.emplace_back(*memory);
  }
  return views;
}

std::vector<at::Tensor> lock_living(std::span<const WeakView> views) {
  std::vector<at::Tensor> living;
  for (const WeakView& view : views) {
    if (at::Tensor tensor = view.lock(); tensor.defined()) living.push_back(std::move(tensor));
  }
  return living;
}

}  // namespace torchblame::detail
