#pragma once

#include <optional>
#include <span>
#include <vector>

#include "anomaly/ops/accelerator.h"

// Scans on all cards. `Accelerator` says what each of these does.

namespace torchblame::detail {

bool can_scan_on(c10::Device device);
std::vector<Ticket> launch_scans(std::span<const Memory> memories, ScanRequest request);
bool finish_scans();
std::optional<Scanned> read_scan(Ticket ticket, c10::ScalarType type, bool is_gated);
bool is_any_scan_alarming();
Ticket launch_captured_scan(std::span<const Memory> memories);
Kinds read_captured_scan(Ticket ticket);

}  // namespace torchblame::detail
