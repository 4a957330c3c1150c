#include "anomaly/findings/host_copy.h"

#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <cstring>

#include "anomaly/base/thread_state.h"
#include "anomaly/tensors/weak_view.h"

namespace torchblame::detail {

std::optional<HostCopy> HostCopy::of(const at::Tensor& tensor) {
  const auto memory = tensor.defined() && !tensor.is_sparse() ? memory_of(tensor) : std::nullopt;
  if (!memory || !memory->is_floating() || !memory->region.dense ||
      memory->impl->numel() > kMaxValues)
    return std::nullopt;
  HostCopy copy;
  copy.type_ = memory->type;
  copy.encoding_ = memory->layout.encoding;
  if (memory->on_cpu()) {
    copy.from_cpu_.assign(memory->layout.data,
                          memory->layout.data + (memory->region.end - memory->region.begin));
    return copy;
  }
  if (!tensor.is_cuda() || !memory->impl->is_contiguous()) return std::nullopt;
  const Nested unobserved(thread_state().unobserved_depth);
  copy.from_gpu_ = at::empty(tensor.sizes(), at::TensorOptions(memory->type).pinned_memory(true));
  copy.from_gpu_.copy_(WeakView(*memory).lock(), true);
  const c10::impl::VirtualGuardImpl backend(tensor.device().type());
  copy.arrival_.emplace(tensor.device().type()).record(backend.getStream(tensor.device()));
  return copy;
}

std::span<const std::byte> HostCopy::bytes() const {
  if (!from_gpu_.defined()) return from_cpu_;
  return {data_of(*storage_of(from_gpu_)), from_gpu_.nbytes()};
}

bool HostCopy::is_all_zero() const {
  return scan_dense(bytes().data(), std::ssize(bytes()) / encoding_->width, *encoding_).peak == 0;
}

std::vector<double> HostCopy::values() const {
  std::vector<double> all;
  const auto width = static_cast<std::size_t>(encoding_->width);
  for (std::span rest = bytes(); rest.size() >= width; rest = rest.subspan(width)) {
    std::uint64_t bits = 0;
    std::memcpy(&bits, rest.data(), width);
    all.push_back(decode(type_, bits));
  }
  return all;
}

bool HostCopy::has_bits_of(const HostCopy& other) const {
  return std::ranges::equal(bytes(), other.bytes());
}

}  // namespace torchblame::detail
