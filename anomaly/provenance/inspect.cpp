#include "anomaly/provenance/inspect.h"

#include <c10/core/GradMode.h>

#include <utility>

#include "anomaly/base/thread_state.h"
#include "anomaly/provenance/call_probe.h"
#include "anomaly/provenance/device_log.h"

namespace torchblame::detail {
namespace {

DeviceScan scan_on_cpu(const Memory& memory) {
  const Kinds kinds = scan_memory(memory).kinds;
  const auto any = [&](NonFinite kind) { return (kinds & kind) != 0 ? 1 : 0; };
  return {{.nans = any(kNaN), .pos_infs = any(kPosInf), .neg_infs = any(kNegInf)},
          memory.impl->numel() == 1 ? element_at(memory, 0) : 0};
}

// For devices that we have no kernel for.
DeviceScan scan_copy(const at::Tensor& tensor) {
  const Nested unobserved(thread_state().unobserved_depth);
  const c10::NoGradGuard no_grad;
  const at::Tensor copy = tensor.cpu();
  const auto memory = memory_of(copy);
  return memory ? scan_on_cpu(*memory) : DeviceScan();
}

bool has_unreachable_values(const at::Tensor& tensor) {
  return tensor.is_mkldnn() || tensor.is_nested();
}

}  // namespace

const BadTensor* Inspection::worst(std::size_t first, std::size_t last) const {
  const BadTensor* winner = nullptr;
  for (const BadTensor& bad : bad) {
    if (bad.index < first || bad.index >= last) continue;
    if (winner == nullptr || is_likelier(*bad.origins.best(), *winner->origins.best())) {
      winner = &bad;
    }
  }
  return winner;
}

const OpInfo& backward_reader() {
  static const OpInfo& op = pseudo_op("backward");
  return op;
}

Inspection inspect(std::span<const at::Tensor> tensors, const OpInfo& reader) {
  Inspection inspection;
  inspection.scalars.resize(tensors.size());
  const auto note = [&](std::size_t index, const at::Tensor& part, const Memory& memory,
                        const DeviceScan& scan) {
    if (memory.impl->numel() == 1) inspection.scalars[index] = scan.first_value;
    if (const Kinds kinds = scan.census.kinds(); kinds != 0) {
      inspection.bad.push_back({index, part, scan.census, origins_of(part, kinds, reader)});
    }
  };

  std::vector<std::pair<std::size_t, at::Tensor>> on_device;
  std::vector<Memory> memories;
  const auto look_at = [&](std::size_t index, const at::Tensor& part, const Memory& memory) {
    if (!memory.is_floating()) return;
    if (memory.on_cpu()) {
      note(index, part, memory, scan_on_cpu(memory));
    } else if (!accelerator().is_capturing(part.device())) {
      on_device.emplace_back(index, part);
      memories.push_back(memory);
    }
  };
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    if (const auto memory = memory_of(tensors[index])) {
      look_at(index, tensors[index], *memory);
      continue;
    }
    for (const at::Tensor& part : unwrapped(tensors[index])) {
      if (const auto memory = memory_of(part)) {
        look_at(index, part, *memory);
      } else if (has_unreachable_values(part)) {
        ++inspection.unreadable;
      }
    }
  }
  if (memories.empty()) return inspection;
  const auto scans = settle_device_log(memories);
  for (std::size_t i = 0; i < memories.size(); ++i) {
    const auto& [index, part] = on_device[i];
    const std::optional<DeviceScan>& scan = scans[i];
    note(index, part, memories[i], scan ? *scan : scan_copy(part));
  }
  return inspection;
}

}  // namespace torchblame::detail
