#include "anomaly/provenance/unscanned.h"

#include <unordered_map>

#include "exceptions/shared_state.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kSpareWrites = 64;

struct LastWrite {
  WeakStorage storage;
  const OpInfo* op = nullptr;
  Context context;
};

struct Unscanned {
  std::unordered_map<const void*, LastWrite> by_storage;
  std::size_t limit = kSpareWrites;
};

}  // namespace

void note_unscanned(const WeakStorage& storage, const OpInfo& op, const Context& context) {
  const Locked<Unscanned> unscanned;
  auto& writes = unscanned->by_storage;
  if (writes.size() >= unscanned->limit) {
    std::erase_if(writes, [](const auto& each) { return !each.second.storage.is_alive(); });
    unscanned->limit = (2 * writes.size()) + kSpareWrites;
  }
  LastWrite& write = writes[storage.address()];
  if (!write.storage) write.storage = storage;
  write.op = &op;
  write.context = context;
}

OriginPtr guess_from_unscanned(const void* storage, NonFinite kind) {
  const Locked<Unscanned> unscanned;
  const auto found = unscanned->by_storage.find(storage);
  if (found == unscanned->by_storage.end()) return nullptr;
  auto origin = make_origin(kind, HowBorn::Computed, found->second.op, found->second.context);
  origin->doubt = std::make_shared<Doubt>(Doubt{.may_be_older = true});
  return origin;
}

}  // namespace torchblame::detail
