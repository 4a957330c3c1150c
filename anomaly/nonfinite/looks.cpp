#include "anomaly/nonfinite/looks.h"

#include <algorithm>
#include <utility>

#include "anomaly/base/progress.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/nonfinite/marks.h"
#include "exceptions/report/text.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxLooks = 64;

struct Looks {  // Its lock also guards `Origin::looks`.
  std::vector<Look> at_unscanned;
};

Look::Way way_of(const OpInfo& op) {
  if (op.special == Special::Test) return Look::Way::Test;
  return op.special == Special::Repair ? Look::Way::Repair : Look::Way::Read;
}

bool compares_with_other_values(const Call& call) {
  return call.op.is(Math::TellNan) && call.op.arguments.size() > 1 &&
         (call.operands.size() < 2 ||
          storage_of(*call.operands[0].tensor) != storage_of(*call.operands[1].tensor));
}

void remember(std::vector<Look>& looks, const Look& look) {
  std::erase_if(looks, [&](const Look& each) {
    return each.trace == look.trace && each.way == look.way && each.at_scalar == look.at_scalar &&
           each.tells_nan == look.tells_nan;
  });
  if (looks.size() == kMaxLooks) looks.erase(looks.begin());
  looks.push_back(look);
}

}  // namespace

void note_look(const Call& call, const Memory& memory, bool is_known) {
  const OpInfo& op = call.op;
  const Origins marked = marks_in(memory.region);
  if (is_known && marked.kinds() == 0) return;
  const bool tells_nan = op.special == Special::Repair || op.is(Math::TellNan);
  Look look{way_of(op), memory.impl->numel() == 1, Trace::capture(), next_tick(), tells_nan};
  const Locked<Looks> looks;
  for (const NonFinite kind : kEachKind) {
    if (marked[kind]) remember(marked[kind]->blamed().looks, look);
  }
  look.is_at_marks = false;
  // This may be any tensor, and `x == 0` is in many of torch's own derivatives.
  look.tells_nan &= !compares_with_other_values(call);
  if (!is_known) remember(looks->at_unscanned, look);
}

std::vector<Look> looks_at(std::span<const OriginPtr> origins) {
  const Locked<Looks> looks;
  std::vector<Look> found = looks->at_unscanned;
  for (const OriginPtr& origin : origins) {
    std::ranges::copy(origin->blamed().looks, std::back_inserter(found));
  }
  return found;
}

}  // namespace torchblame::detail
