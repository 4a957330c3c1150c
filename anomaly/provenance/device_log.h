#pragma once

#include <optional>
#include <span>
#include <vector>

#include "anomaly/ops/accelerator.h"

// Ops on a device are logged while their scans are queued. Once the scans are in, the blame rule
// runs over the log, as it would have at once on the CPU.

namespace torchblame::detail {

void log_device_result(const Call& call, const Operand& result, const Memory& memory);

/// Scans `extra` too, waits once, and judges all that was logged. Returns the extra scans, each
/// empty if it could not be made.
std::vector<std::optional<DeviceScan>> settle_device_log(std::span<const Memory> extra = {});

}  // namespace torchblame::detail
