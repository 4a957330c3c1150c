#include "anomaly/nonfinite/unscanned.h"

#include <utility>

#include "anomaly/base/shared_state.h"
#include "anomaly/tensors/storage_map.h"

namespace torchblame::detail {
namespace {

struct LastWrite {
  const OpInfo* op = nullptr;
  Context context;
};

struct Unscanned : StorageMap<LastWrite> {};

}  // namespace

void note_unscanned(const WeakStorage& storage, const OpInfo& op, const Context& context) {
  LastWrite write{&op, context};
  std::swap(Locked<Unscanned>()->obtain(storage), write);
}

OriginPtr guess_from_unscanned(const Region& region, NonFinite kind) {
  const Locked<Unscanned> unscanned;
  const LastWrite* write = unscanned->find(region.id());
  if (write == nullptr) return nullptr;
  auto origin = make_origin(kind, HowBorn::Computed, write->op, write->context);
  origin->doubt = std::make_shared<Doubt>(Doubt{.may_be_older = true});
  return origin;
}

}  // namespace torchblame::detail
