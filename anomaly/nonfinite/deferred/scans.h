#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>
#include <vector>

#include "anomaly/ops/accelerator.h"

// Scans tensors wherever they are, so that the journal need not know.

namespace torchblame::detail {

/// A scan on the CPU has its result at once, and one on a GPU has a ticket for it.
struct StartedScan {
  std::optional<Scanned> found;
  Ticket ticket = 0;
};

/// Starts a scan of each tensor that has floating-point values on a device that we can scan.
std::vector<StartedScan> start_scans(std::span<const at::Tensor> tensors, ScanRequest request = {});

/// Scans and waits. A tensor that cannot be scanned gets no result.
std::vector<std::optional<Kinds>> scan_now(std::span<const at::Tensor> tensors);

Scanned scan_on_cpu(const Memory& memory);

}  // namespace torchblame::detail
