#include "anomaly/nonfinite/host_copy.h"

#include <ATen/ops/empty.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "anomaly/base/thread_state.h"
#include "anomaly/ops/accelerator.h"
#include "anomaly/tensors/weak_view.h"

namespace torchblame::detail {

struct HostCopy::Transfer {
  enum State : std::uint8_t { Underway, Arrived, Lost };

  explicit Transfer(c10::DeviceType device) : arrival(device) {}

  // To free pinned memory torch records an event, and aborts the process if the context has died.
  static void release(Transfer* transfer) {
    if (transfer->ask() != Lost) accelerator().beside_captures([&] { delete transfer; });
  }

  State ask() {
    if (state == Lost || getpid() != process) return Lost;
    try {
      accelerator().beside_captures([&] { state = arrival.query() ? Arrived : Underway; });
    } catch (const c10::Error&) {
      state = Lost;
    }
    return state;
  }

  at::Tensor pinned;
  c10::Event arrival;
  std::atomic<State> state = Underway;
  pid_t process = getpid();  // A forked child must not touch its parent's device.
};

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
  if (!(tensor.is_cuda() || tensor.is_xpu()) || !memory->impl->is_contiguous()) return std::nullopt;
  const Nested unobserved(thread_state().unobserved_depth);
  accelerator().beside_captures([&] {
    copy.from_gpu_.reset(new Transfer(tensor.device().type()), Transfer::release);
    at::Tensor& pinned = copy.from_gpu_->pinned;
    pinned = at::empty(tensor.sizes(), at::TensorOptions(memory->type).pinned_memory(true));
    pinned.copy_(WeakView(*memory).lock(), true);
    const c10::impl::VirtualGuardImpl backend(tensor.device().type());
    copy.from_gpu_->arrival.record(backend.getStream(tensor.device()));
  });
  return copy;
}

bool HostCopy::has_arrived() const {
  return !from_gpu_ || from_gpu_->state == Transfer::Arrived ||
         from_gpu_->ask() == Transfer::Arrived;
}

std::span<const std::byte> HostCopy::bytes() const {
  if (!from_gpu_) return from_cpu_;
  return {data_of(*storage_of(from_gpu_->pinned)), from_gpu_->pinned.nbytes()};
}

bool HostCopy::is_all_zero() const {
  return scan_dense(bytes().data(), std::ssize(bytes()) / encoding_->width, *encoding_).peak == 0;
}

double HostCopy::value_at(std::size_t position) const {
  const auto width = static_cast<std::size_t>(encoding_->width);
  std::uint64_t bits = 0;
  std::memcpy(&bits, bytes().subspan(position * width, width).data(), width);
  return decode(type_, bits);
}

std::vector<double> HostCopy::values() const {
  std::vector<double> all(bytes().size() / static_cast<std::size_t>(encoding_->width));
  for (std::size_t i = 0; i < all.size(); ++i) all[i] = value_at(i);
  return all;
}

bool HostCopy::has_bits_of(const HostCopy& other) const {
  return std::ranges::equal(bytes(), other.bytes());
}

}  // namespace torchblame::detail
