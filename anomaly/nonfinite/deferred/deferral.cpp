#include "anomaly/nonfinite/deferred/deferral.h"

#include <algorithm>
#include <cmath>

#include "anomaly/base/switches.h"
#include "anomaly/base/torch_compat.h"
#include "anomaly/nonfinite/collectives.h"
#include "anomaly/nonfinite/deferred/candidates.h"
#include "anomaly/ops/accelerator.h"
#include "anomaly/record/node_trace.h"
#include "anomaly/tensors/tensors.h"

namespace torchblame::detail {
namespace {

// A NaN that is a number has its origin only now, and a Function's node may soon be gone.
bool has_fleeting_origin(const Operand& operand) {
  const at::Tensor& tensor = *operand.tensor;
  if (!tensor.unsafeGetTensorImpl()->is_wrapped_number())
    return operand.access == Access::Read && custom_function_behind(tensor) != nullptr;
  return std::isnan(read_element(tensor.scalar_type(), data_of(*storage_of(tensor))));
}

// `scan_with_op` looks closer at an op for which this is true.
bool may_scan_with_op(const Call& call, const ThreadState& thread) {
  if (scans_each_result()) return true;
  if (thread.is_updating && thread.backward_depth == 0)
    return !call.results.empty() && call.results[0].tensor->scalar_type() == c10::kHalf;
  if (computes_with_peers() && (may_be_singular(call.op) || call.op.is(Family::Softmax)))
    return true;
  return may_be_singular(call.op) && (thread.backward_depth > 0 || is_in_backward_pass());
}

}  // namespace

bool is_written_down(const Call& call) {
  const std::span<const Operand> operands = call.operands;
  const std::span<const Operand> results = call.results;
  if (call.touches_device()) {
    const auto is_on_gpu = [](const Operand& each) { return each.tensor->is_cuda(); };
    for (const auto tensors : {operands, results}) {
      const auto found = std::ranges::find_if(tensors, is_on_gpu);
      if (found == tensors.end()) continue;
      const c10::Device device = found->tensor->device();
      return accelerator().can_scan(device) && !accelerator().is_capturing(device);
    }
  }
  const auto tensors = results.empty() ? operands : results;
  return is_cpu_journaled() && !tensors.empty() && tensors[0].tensor->is_cpu();
}

Deferral deferral_of(const Call& call, const Arguments& arguments, const ThreadState& thread) {
  if (!is_written_down(call)) return Deferral::None;
  const OpInfo& op = call.op;
  const bool is_plain = !op.is_seeded && !op.custom && !op.is_pseudo &&
                        !op.is(Special::Collective) && arguments.others.empty() &&
                        kPlainKeys.isSupersetOf(call.keys);
  return is_plain && !may_scan_with_op(call, thread) &&
                 std::ranges::none_of(call.operands, has_fleeting_origin)
             ? Deferral::InLog
             : Deferral::AsEntry;
}

}  // namespace torchblame::detail
