#include "anomaly/observer/results.h"

#include <utility>

#include "anomaly/ops/bounds.h"
#include "anomaly/provenance/call_probe.h"
#include "anomaly/provenance/device_log.h"
#include "anomaly/tensors/tensors.h"

namespace torchblame::detail {
namespace {

// Such a copy returns before its values have arrived.
bool is_still_copying(const Call& call) {
  return call.op.special == Special::Transfer && call.reads_device() &&
         call.number("non_blocking") == 1.0;
}

}  // namespace

[[gnu::hot]] void scan_results(const Call& call, std::span<const Operand> results) {
  c10::SmallVector<std::pair<const Operand*, Kinds>, 2> non_finite;
  c10::SmallVector<Region, 4> cleaned;
  for (const Operand& result : results) {
    const at::Tensor& tensor = *result.tensor;
    const auto memory =
        encoding_of(tensor.scalar_type()) == nullptr ? std::nullopt : memory_of(tensor);
    if (memory && !memory->on_cpu()) {
      log_device_result(call, result, *memory);
      continue;
    }
    Scan scan;
    if (memory && !is_still_copying(call)) {
      scan = scan_memory(*memory);
      if (is_large(tensor)) note_scan(call, tensor, scan);
    } else if (is_large(tensor)) {
      forget_bound(storage_of(tensor));
    }
    if (scan.kinds != 0) [[unlikely]] {
      non_finite.emplace_back(&result, scan.kinds);
    } else if (memory && result.access != Access::Read && may_be_marked(memory->region.storage)) {
      cleaned.push_back(memory->region);
    }
  }
  // The value may have come from a device, whose ops have not been judged yet.
  if (!non_finite.empty() && call.reads_device()) settle_device_log();
  for (const auto& [result, kinds] : non_finite) attribute_result(call, *result, kinds);
  // Last, since one result's old marks may explain another's values.
  for (const Region& region : cleaned) replace_marks(region, {});
}

}  // namespace torchblame::detail
