#include "anomaly/observer/looking.h"

#include <cmath>

#include "anomaly/journal/journal.h"
#include "anomaly/provenance/call_probe.h"
#include "anomaly/provenance/looks.h"
#include "anomaly/survey/escapes.h"

namespace torchblame::detail {
namespace {

constexpr std::int64_t kGlance = 4096;

// The result is empty where the answer would take a wait, or a long scan.
std::optional<bool> is_bad_at_a_glance(const Call& call, const Memory& memory) {
  if (call.op.special == Special::Item) return !std::isfinite(call.item);
  // autograd detaches each result that it saves.
  const std::int64_t limit = call.op.special == Special::Detach ? 1 : kGlance;
  if (!memory.on_cpu() || memory.impl->numel() > limit) return std::nullopt;
  return scan_memory(memory).kinds != 0;
}

}  // namespace

void observe_look(const Call& call) {
  for (const Operand& operand : call.operands) {
    const at::Tensor& tensor = *operand.tensor;
    if (tensor.is_cpu() && !is_cpu_journaled() && !may_be_marked(storage_of(tensor))) continue;
    const auto memory = memory_of(tensor);
    if (!memory || !memory->is_floating() || operand.access == Access::Overwrite) continue;
    if (!tensor.is_cpu() || is_cpu_journaled()) {
      const std::optional<bool> is_bad = is_bad_at_a_glance(call, *memory);
      if (!is_bad) {
        // A tensor that NumPy is to read is copied to the host first.
        if (call.op.special != Special::Detach) note_look(call.op, *memory, false);
        continue;
      }
      if (!*is_bad) continue;
      update_marks(tensor,
                   is_scalar(tensor) && tensor.requires_grad() ? Purpose::Harm : Purpose::Upkeep);
    }
    // Without our kernels a GPU's tensor has no marks yet.
    note_look(call.op, *memory, tensor.is_cpu() || accelerator().can_scan(tensor.device()));
    if (call.op.special != Special::Item) continue;
    note_item(tensor, call.item);
    note_exit(tensor, FindingForm::Item, std::isnan(call.item));
  }
}

}  // namespace torchblame::detail
