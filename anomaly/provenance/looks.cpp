#include "anomaly/provenance/looks.h"

#include <algorithm>
#include <utility>

#include "anomaly/base/progress.h"
#include "anomaly/provenance/marks.h"
#include "anomaly/tensors/tensors.h"
#include "exceptions/shared_state.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxLooks = 64;

struct Looks {  // Its lock also guards `Origin::looks`.
  std::vector<Look> on_devices;
};

Look::Way way_of(const OpInfo& op) {
  if (op.special == Special::Test) return Look::Way::Test;
  return op.special == Special::Repair ? Look::Way::Repair : Look::Way::Read;
}

void remember(std::vector<Look>& looks, const Look& look) {
  std::erase_if(looks, [&](const Look& each) {
    return each.trace == look.trace && each.way == look.way && each.at_scalar == look.at_scalar;
  });
  if (looks.size() == kMaxLooks) looks.erase(looks.begin());
  looks.push_back(look);
}

}  // namespace

void note_look(const Call& call) {
  for (const Operand& operand : call.operands) {
    const at::Tensor& tensor = *operand.tensor;
    if (tensor.is_cpu() && !may_be_marked(storage_of(tensor))) continue;
    const auto memory = memory_of(tensor);
    if (!memory || !memory->is_floating() || operand.access == Access::Overwrite) continue;
    const Origins marked = marks_in(memory->region);
    if (memory->on_cpu() && marked.kinds() == 0) continue;
    const Look look{way_of(call.op), memory->impl->numel() == 1, Trace::capture(), next_tick()};
    const Locked<Looks> looks;
    if (!memory->on_cpu()) remember(looks->on_devices, look);
    for (const NonFinite kind : kEachKind) {
      if (marked[kind]) remember(marked[kind]->blamed().looks, look);
    }
  }
}

std::vector<Look> looks_at(std::span<const OriginPtr> origins) {
  const Locked<Looks> looks;
  std::vector<Look> found = looks->on_devices;
  for (const OriginPtr& origin : origins) {
    std::ranges::copy(origin->blamed().looks, std::back_inserter(found));
  }
  return found;
}

}  // namespace torchblame::detail
