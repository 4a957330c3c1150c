#include "anomaly/tensors/weak_view.h"

#include <utility>

namespace torchblame::detail {

WeakView::WeakView(const Memory& memory)
    : storage_(memory.region.weak_storage()),
      type_(memory.type),
      offset_(memory.impl->storage_offset()),
      sizes_(memory.impl->sizes()),
      strides_(memory.impl->strides()) {}

at::Tensor WeakView::lock() const {
  auto weak = c10::weak_intrusive_ptr<c10::StorageImpl>::reclaim(
      const_cast<c10::StorageImpl*>(static_cast<const c10::StorageImpl*>(storage_.address())));
  c10::Storage storage(weak.lock());
  weak.release();  // The count that it borrowed belongs to `storage_`.
  if (!storage) return {};
  const c10::DispatchKeySet keys(c10::computeDispatchKey(type_, c10::kStrided, storage.device()));
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, std::move(storage), keys, c10::scalarTypeToTypeMeta(type_));
  view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes_, strides_, offset_);
  return view;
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
