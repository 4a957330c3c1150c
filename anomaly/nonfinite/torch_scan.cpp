#include "anomaly/nonfinite/torch_scan.h"

#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/stack.h>

#include <cmath>
#include <limits>
#include <map>
#include <utility>

#include "anomaly/nonfinite/deferred/rerun.h"
#include "anomaly/nonfinite/deferred/scans.h"

namespace torchblame::detail {
namespace {

at::Tensor peaks_of(std::span<const at::Tensor> tensors, std::span<const std::size_t> positions) {
  std::vector<at::Tensor> peaks(positions.size());
  // torch launches once for a list only if all of it has one dtype.
  std::map<c10::ScalarType, std::pair<std::vector<at::Tensor>, std::vector<std::size_t>>> by_type;
  for (std::size_t i = 0; i < positions.size(); ++i) {
    at::Tensor values = tensors[positions[i]];
    if (values.layout() != c10::kStrided) values = sparse_values(*values.unsafeGetTensorImpl());
    if (values.itemsize() == 1) values = values.to(c10::kFloat);
    if (values.numel() == 1 && !values.is_complex()) {
      peaks[i] = values.reshape({});
      continue;
    }
    auto& [list, places] = by_type[values.scalar_type()];
    list.push_back(std::move(values));
    places.push_back(i);
  }
  for (const auto& [type, group] : by_type) {
    const auto norms = at::_foreach_norm(group.first, std::numeric_limits<double>::infinity());
    for (std::size_t i = 0; i < norms.size(); ++i) peaks[group.second[i]] = norms[i];
  }
  return at::stack(peaks);
}

}  // namespace

std::vector<Scanned> scan_with_torch(std::span<const at::Tensor> tensors) {
  const Unnoticed unnoticed;
  std::vector<Scanned> found(tensors.size());
  for (const auto& [positions, on_device] : peaks_with_torch(tensors)) {
    const at::Tensor peaks = on_device.cpu();
    const Memory on_host = memory_of(peaks).value();
    for (std::size_t i = 0; i < positions.size(); ++i) {
      Scanned& own = found[positions[i]];
      own.first_value = element_at(on_host, static_cast<std::int64_t>(i));
      if (std::isfinite(own.first_value)) continue;
      const at::Tensor copy = tensors[positions[i]].cpu();
      own = scan_on_cpu(memory_of(copy).value());
    }
  }
  return found;
}

std::vector<DevicePeaks> peaks_with_torch(std::span<const at::Tensor> tensors) {
  const Unnoticed unnoticed;
  std::map<std::pair<c10::DeviceType, c10::DeviceIndex>, std::vector<std::size_t>> by_device;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].defined())
      by_device[{tensors[i].device().type(), tensors[i].device().index()}].push_back(i);
  }
  std::vector<DevicePeaks> peaks;
  peaks.reserve(by_device.size());
  for (const auto& [device, positions] : by_device)
    peaks.push_back({positions, peaks_of(tensors, positions)});
  return peaks;
}

}  // namespace torchblame::detail
