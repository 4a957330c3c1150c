#include "anomaly/nonfinite/deferred/scans.h"

namespace torchblame::detail {

Scanned scan_on_cpu(const Memory& memory) {
  const Scan scan = scan_memory(memory);
  return {scan.kinds, scan.kinds == 0 && scan.peak >= huge_magnitude_of(*memory.layout.encoding),
          memory.impl->numel() == 1 ? element_at(memory, 0) : 0};
}

std::vector<StartedScan> start_scans(std::span<const at::Tensor> tensors, ScanRequest request) {
  std::vector<StartedScan> started(tensors.size());
  std::vector<Memory> on_devices;
  std::vector<std::size_t> positions;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto memory = memory_of(tensors[i]);
    if (!memory || !memory->is_floating()) continue;
    if (!memory->on_cpu()) {
      on_devices.push_back(*memory);
      positions.push_back(i);
    } else if (request.gate == 0) {
      started[i].found = scan_on_cpu(*memory);
    }
  }
  if (on_devices.empty()) return started;
  const std::vector<Ticket> tickets = accelerator().enqueue_scans(on_devices, request);
  for (std::size_t i = 0; i < tickets.size(); ++i) started[positions[i]].ticket = tickets[i];
  return started;
}

std::vector<std::optional<Kinds>> scan_now(std::span<const at::Tensor> tensors) {
  std::vector<StartedScan> started = start_scans(tensors);
  const bool have_run =
      std::ranges::any_of(started, &StartedScan::ticket) && accelerator().wait_for_scans();
  std::vector<std::optional<Kinds>> kinds(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    auto& [found, ticket] = started[i];
    if (have_run && ticket != 0)
      found = accelerator().result_of(ticket, tensors[i].scalar_type(), false);
    if (found) kinds[i] = found->kinds;
  }
  return kinds;
}

}  // namespace torchblame::detail
