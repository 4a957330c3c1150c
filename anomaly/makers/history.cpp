#include "anomaly/makers/history.h"

#include <algorithm>
#include <functional>
#include <ranges>
#include "anomaly/makers/record.h"

namespace torchblame::detail {

History::History() : makings_(known_makings()) {
  // Of two copies of a making, the one that was pinned longer answers more.
  std::ranges::sort(makings_, std::greater<>(),
                    [](const Making& each) { return std::pair(each.number, each.held_until); });
  for (const Making& making : makings_) {
    std::vector<const Making*>& known = by_storage_[making.result.storage];
    if (known.empty() || known.back()->number != making.number) known.push_back(&making);
  }
}

std::vector<const Making*> History::makings_of(const Sight& sight) const {
  std::vector<const Making*> found;
  const auto known = by_storage_.find(sight.tensor.storage);
  if (known == by_storage_.end()) return found;
  for (const Making* making : known->second) {
    if (!making->concerns(sight)) continue;
    found.push_back(making);
    if (making->act == Act::Makes) break;
  }
  return found;
}

const Making* History::root_of(const Sight& sight) const {
  const std::vector<const Making*> makings = makings_of(sight);
  for (const Making* making : makings | std::views::reverse) {
    if (making->act != Act::Makes && making->act != Act::Fills && making->act != Act::Adopts)
      continue;
    return making->result.form.type == sight.tensor.form.type ? making : nullptr;
  }
  return nullptr;
}

const Making* History::shaper_of(const Sight& sight) const {
  const Glimpse& tensor = sight.tensor;
  std::vector<const Making*> alike = makings_of(sight);
  std::erase_if(alike, [&](const Making* each) {
    return each->sets_values() || each->result.form != tensor.form;
  });
  for (const Making* view : alike) {
    if (view->result.tensor == tensor.tensor) return view;
  }
  const Making* root = root_of(sight);
  if (root != nullptr && root->result.form == tensor.form) return root;
  // The tensor is one of many from a split, or has taken a view's place, as a parameter does.
  const bool is_one_line = std::ranges::all_of(
      alike, [&](const Making* each) { return each->trace == alike.front()->trace; });
  return !alike.empty() && is_one_line ? alike.front() : nullptr;
}

const Making* History::writer_of(const Sight& sight) const {
  const Making* writer = last_seen_writer_of(sight);
  if (writer == nullptr) return nullptr;
  // A write is counted after it has been recorded.
  const auto writes_since =
      static_cast<std::uint16_t>(sight.tensor.version - writer->result.version);
  return writes_since <= (writer->act == Act::Makes ? 0 : 1) ? writer : nullptr;
}

const Making* History::last_seen_writer_of(const Sight& sight) const {
  const std::vector<const Making*> makings = makings_of(sight);
  const auto writer = std::ranges::find_if(makings, &Making::sets_values);
  if (writer != makings.end()) return *writer;
  return !makings.empty() && makings.back()->act == Act::Adopts ? makings.back() : nullptr;
}

}  // namespace torchblame::detail
