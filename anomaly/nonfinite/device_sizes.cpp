#include "anomaly/nonfinite/device_sizes.h"

#include <algorithm>
#include <cmath>

#include "anomaly/nonfinite/torch_scan.h"

namespace torchblame::detail {
namespace {

float magnitude_in(const Scanned& peak) {
  return peak.kinds == 0 && std::isfinite(peak.first_value)
             ? static_cast<float>(std::abs(peak.first_value))
             : kUnknownSize;
}

}  // namespace

std::optional<float> DeviceSize::read() const {
  if (ticket == 0) return known;
  const std::optional<Scanned> peak = accelerator().result_of(ticket, type, true);
  return peak ? std::optional(magnitude_in(*peak)) : std::nullopt;
}

std::vector<DeviceSize> start_sampling(std::span<const at::Tensor> tensors) {
  std::vector<DeviceSize> sizes(tensors.size());
  if (tensors.empty()) return sizes;
  if (!accelerator().can_scan(tensors.front().device())) {
    const std::vector<float> whole = whole_sizes(tensors);
    for (std::size_t i = 0; i < whole.size(); ++i) sizes[i].known = whole[i];
    return sizes;
  }
  std::vector<Memory> memories;
  std::vector<DeviceSize*> sampled;
  memories.reserve(tensors.size());
  sampled.reserve(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto memory = memory_of(tensors[i]);
    if (!memory || !memory->is_floating() || !memory->region.dense || memory->layout.lanes != 1)
      continue;
    sizes[i].type = memory->type;
    memories.push_back(*memory);
    sampled.push_back(&sizes[i]);
  }
  const std::vector<Ticket> tickets = accelerator().enqueue_scans(memories, {.only_samples = true});
  for (std::size_t i = 0; i < tickets.size(); ++i) sampled[i]->ticket = tickets[i];
  return sizes;
}

std::vector<float> whole_sizes(std::span<const at::Tensor> tensors) {
  std::vector<float> sizes(tensors.size(), kUnknownSize);
  if (tensors.empty() || accelerator().is_capturing(tensors.front().device())) return sizes;
  try {
    accelerator().beside_captures(
        [&] { std::ranges::transform(scan_with_torch(tensors), sizes.begin(), magnitude_in); });
  } catch (const c10::Error&) {
    sizes.assign(tensors.size(), kUnknownSize);
  }
  return sizes;
}

}  // namespace torchblame::detail
