#include "anomaly/nonfinite/device_sizes.h"

#include <algorithm>
#include <cmath>

#include "anomaly/nonfinite/deferred/rerun.h"
#include "anomaly/nonfinite/torch_scan.h"
#include "anomaly/tensors/weak_view.h"

namespace torchblame::detail {
namespace {

float magnitude_of(double peak) {
  return std::isfinite(peak) ? static_cast<float>(std::abs(peak)) : kUnknownSize;
}

float magnitude_in(const Scanned& peak) {
  return peak.kinds == 0 ? magnitude_of(peak.first_value) : kUnknownSize;
}

std::optional<c10::Device> device_of(std::span<const at::Tensor> tensors) {
  const auto any = std::ranges::find_if(tensors, &at::Tensor::defined);
  return any == tensors.end() ? std::nullopt : std::optional(any->device());
}

// Those of some tensors that have a size, and the position of each among them.
struct Sampled {
  explicit Sampled(std::span<const at::Tensor> tensors) {
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const auto memory = memory_of(tensors[i]);
      if (memory && !memory->on_cpu() && memory->is_floating() && memory->region.dense &&
          memory->layout.lanes == 1) {
        memories.push_back(*memory);
        positions.push_back(i);
      }
    }
  }

  std::vector<Memory> memories;
  std::vector<std::size_t> positions;
};

void sample_with_kernels(const Sampled& sampled, std::span<DeviceSize> sizes) {
  const std::vector<Ticket> tickets =
      accelerator().enqueue_scans(sampled.memories, {.only_samples = true});
  for (std::size_t i = 0; i < tickets.size(); ++i)
    sizes[sampled.positions[i]] = {.ticket = tickets[i], .type = sampled.memories[i].type};
}

void sample_with_torch(const Sampled& sampled, std::span<DeviceSize> sizes) {
  const Unnoticed unnoticed;
  std::vector<at::Tensor> plain(sizes.size());  // A subclass would see torch's ops.
  for (std::size_t i = 0; i < sampled.positions.size(); ++i)
    plain[sampled.positions[i]] = WeakView(sampled.memories[i]).lock();
  for (const auto& [positions, values] : peaks_with_torch(plain)) {
    std::optional<HostCopy> copy = HostCopy::of(values);
    if (!copy) continue;
    const auto peaks = std::make_shared<const HostCopy>(std::move(*copy));
    for (std::size_t i = 0; i < positions.size(); ++i)
      sizes[positions[i]] = {.peaks = peaks, .position = i};
  }
}

// The program is to meet the error of a dead device in a call of its own.
void unless_device_fails(const std::function<void()>& work) {
  try {
    accelerator().beside_captures(work);
  } catch (const c10::Error&) {
    return;
  }
}

}  // namespace

std::optional<float> DeviceSize::read() const {
  if (peaks) {
    return peaks->has_arrived() ? std::optional(magnitude_of(peaks->value_at(position)))
                                : std::nullopt;
  }
  if (ticket == 0) return kUnknownSize;
  const std::optional<Scanned> peak = accelerator().result_of(ticket, type, true);
  return peak ? std::optional(magnitude_in(*peak)) : std::nullopt;
}

std::vector<DeviceSize> start_sampling(std::span<const at::Tensor> tensors) {
  std::vector<DeviceSize> sizes(tensors.size());
  const Sampled sampled(tensors);
  if (sampled.positions.empty()) return sizes;
  if (accelerator().can_scan(tensors[sampled.positions.front()].device())) {
    sample_with_kernels(sampled, sizes);
  } else {
    unless_device_fails([&] { sample_with_torch(sampled, sizes); });
  }
  return sizes;
}

std::vector<float> sample_now(std::span<const at::Tensor> tensors) {
  const auto device = device_of(tensors);
  if (!device || !accelerator().can_scan(*device)) return whole_sizes(tensors);
  const std::vector<DeviceSize> started = start_sampling(tensors);
  if (std::ranges::any_of(started, &DeviceSize::ticket))
    accelerator().beside_captures([] { accelerator().wait_for_scans(); });
  std::vector<float> sizes(tensors.size());
  std::ranges::transform(started, sizes.begin(),
                         [](const DeviceSize& each) { return each.read().value_or(kUnknownSize); });
  return sizes;
}

std::vector<float> whole_sizes(std::span<const at::Tensor> tensors) {
  std::vector<float> sizes(tensors.size(), kUnknownSize);
  const auto device = device_of(tensors);
  if (!device || accelerator().is_capturing(*device)) return sizes;
  unless_device_fails([&] {
    const std::vector<Scanned> found = scan_with_torch(tensors);
    for (std::size_t i = 0; i < found.size(); ++i) {
      if (tensors[i].defined()) sizes[i] = magnitude_in(found[i]);
    }
  });
  return sizes;
}

}  // namespace torchblame::detail
